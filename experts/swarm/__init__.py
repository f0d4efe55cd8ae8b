"""The DHT: joining it, announcing replicas in it, and discovering them."""
