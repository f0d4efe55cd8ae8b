"""Makes torch see a `sync` expert's weights: handles for them, and what optimizers and DDP do with those."""
