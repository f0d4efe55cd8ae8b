"""`experts demo`: train a language model through a pool that loses one replica and gains another."""
