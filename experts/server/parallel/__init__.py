"""`--tensor-parallel`: one replica on several local devices. The server's own process is rank 0."""
