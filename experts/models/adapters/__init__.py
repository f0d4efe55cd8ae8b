"""peft's LoRA on weights that are on frozen servers."""
