"""The live replicas of one expert, and the work that this client has booked on them."""
