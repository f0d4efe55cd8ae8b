"""`--train sync`: replicas change only together, in commits that a trainer leads."""
