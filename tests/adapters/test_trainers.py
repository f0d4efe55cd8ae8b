"""transformers' and TRL's trainers, with their defaults, tune an adapter as they do on a local model."""

import peft
import pytest
import torch
import transformers

from tests.adapters.swarms import IDS, WAYS, adapted, adapter_of, assert_close, local, parts, remote, save
from tests.helpers import swarm_in_this_process
from tests.models import tiny

TEXTS = ["one", "two, three", "four and five", "six", "seven or eight", "nine"]
# Adam would make a whole step of a gradient's rounding.
SHORT = {"max_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True, "optim": "sgd"}
SHORT |= {"learning_rate": 0.1, "disable_tqdm": True}
pytestmark = pytest.mark.parametrize(("kind", "split"), WAYS)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    own = {"qwen3_moe": {"router_aux_loss_coef": 0.5}, "llama": {}}
    return {kind: save(tmp_path_factory.mktemp(kind), kind, **own[kind]) for kind in own}


@pytest.fixture(scope="module")
def swarm(folders):
    served = [parts(folders[kind], split, "float32") for kind, split in WAYS]
    with swarm_in_this_process({uid: one for own in served for uid, one in own.items()}) as swarm:
        yield swarm


@pytest.fixture
def pair(swarm, folders, kind, split):
    return remote(swarm, folders[kind], split), local(folders[kind], torch.float32)


@pytest.fixture(scope="module")
def trl():
    """Every worker collects this file, and the import takes seconds."""
    import trl

    return trl


def test_trainer_checkpoints_activations_saves_and_resumes(pair, swarm, folders, tmp_path, kind, split):
    def run(model, name, resume=None):
        options = {**SHORT, "save_steps": 1, "activation_checkpointing": True}
        data = [{"input_ids": ids, "labels": ids} for ids in IDS]
        model = adapted(model, target_modules="all-linear")
        arguments = transformers.TrainingArguments(tmp_path / name, **options)
        transformers.Trainer(model, arguments, train_dataset=data).train(resume)
        return adapter_of(model)

    assert_close(run(pair[0], "remote"), expected := run(pair[1], "local"), 1e-5)
    resumed = run(remote(swarm, folders[kind], split), "resumed", str(tmp_path / "remote/checkpoint-1"))
    assert_close(resumed, expected, 1e-5)


def tuned(trainer, model, arguments, data):
    import datasets

    transformers.set_seed(0)
    trainer = trainer(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_dict(data),
        processing_class=tiny.byte_tokenizer(),
        peft_config=peft.LoraConfig(r=2, target_modules="all-linear"),
    )
    loss = trainer.train().training_loss
    return loss, torch.cat([one.flatten() for key, one in adapter_of(trainer.model).items() if "_B" in key])


def assert_tuned_alike(pair, trainer, arguments, data):
    (loss, moved), (local_loss, expected) = (tuned(trainer, one, arguments, data) for one in pair)
    share = 0.2 if arguments.bf16 else 1e-3  # in 16 bits, a router may also choose otherwise
    assert loss == pytest.approx(local_loss, rel=share / 10)
    assert (moved - expected).norm() < share * expected.norm()


@pytest.mark.parametrize("options", [{}, {"packing": True, "max_length": 24, "bf16": False}], ids=str)
def test_sft_trainer_tunes_the_local_adapter(trl, pair, tmp_path, options):
    assert_tuned_alike(pair, trl.SFTTrainer, trl.SFTConfig(tmp_path, **SHORT, **options), {"text": TEXTS})


def test_dpo_trainer_has_the_model_without_its_adapter_for_a_reference(trl, pair, tmp_path):
    data = {"prompt": ["a: ", "b: ", "c: "], "chosen": TEXTS[:3], "rejected": TEXTS[3:]}
    assert_tuned_alike(pair, trl.DPOTrainer, trl.DPOConfig(tmp_path, **SHORT, bf16=False), data)
