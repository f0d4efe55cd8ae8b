"""An MoE model spread by its experts."""
