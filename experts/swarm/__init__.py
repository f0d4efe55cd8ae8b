"""The swarm: joining its DHT, announcing and discovering replicas there, and dialling their servers."""
