"""A gateway's own layers on a GPU. It also runs on the CPU, as a rehearsal."""

import pytest
import torch

from experts.gateway.adapter import ServedAdapters
from experts.gateway.decoders import decoder_for
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.decoding import load_for_decoding
from experts.models.mixtures.loading import CheckpointExperts
from experts.models.storage.checkpoint import Checkpoint
from tests.helpers import reused_node, serve_here
from tests.models import tiny

TEXTS = [[5, 6, 7, 8, 9], [10, 11, 12]]


@pytest.mark.parametrize(("split", "quantize"), [("blocks", None), ("experts", "int8")])
def test_uneven_rows_get_the_logits_that_each_gets_on_the_cpu(tmp_path, device, split, quantize):
    tiny.model("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    checkpoint = Checkpoint(name := str(tmp_path))
    hosted = (
        CheckpointExperts(checkpoint, None)
        if split == "experts"
        else CheckpointBlocks(BlockLoader(checkpoint), None)
    )
    with reused_node() as dht, serve_here(dht, dict(hosted)):
        model, on_cpu = (load_for_decoding(name, one, dht=dht, quantize=quantize) for one in (device, "cpu"))
        assert model.get_output_embeddings().weight.device.type == device
        with torch.inference_mode():
            expected = torch.cat([on_cpu(torch.tensor([text])).logits[:, -1] for text in TEXTS])
            decoder = decoder_for(model, ServedAdapters(model, {}))
            decoder.arrange([-1, -1])
            decoder.step(0, [text[:-1] for text in TEXTS])
            torch.testing.assert_close(
                decoder.step(0, [text[-1:] for text in TEXTS]), expected, rtol=0, atol=1e-4
            )
            decoder.close()
            ids = torch.tensor(TEXTS[:1], device=device)
            assert model.generate(ids, max_new_tokens=1)[0, -1] == expected[0].argmax()
