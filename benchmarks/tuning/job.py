"""LoRA on a model's experts under TRL's SFTTrainer, in a process that steps whenever it is asked to."""

import json
import os
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, NamedTuple

from commands import await_ready, running

PROMPT, NEW_TOKENS = "A class definition is", 24
HELD_OUT = 4  # texts
WAIT_S = 600.0  # for a server's restart, on cores that everything shares


class Settings(NamedTuple):
    model: str
    dtype: str
    split: str
    rank: int
    batch: int
    length: int
    steps: int
    peers: str = ""  # with none, the job is local, on the weights that this split's servers unpack
    output: str = ""  # with a folder, the job also evaluates, saves and generates


class Job:
    def __init__(self, process: Any, name: str) -> None:
        self._process, self._name = process, name

    def ready(self) -> None:
        await_ready(self._process)

    def advance(self) -> dict[str, Any]:
        """A step's loss, tokens and seconds. After the last step, what the job ends with."""
        print(file=self._process.stdin, flush=True)
        line = self._process.stdout.readline() or sys.exit("a training job failed")
        print(self._name, line, end="", file=sys.stderr)
        return json.loads(line)


@contextmanager
def job(settings: Settings, **options: Any) -> Iterator[Job]:
    code = f"import sys; sys.path[0] = {sys.path[0]!r}; from tuning.job import *; train({settings!r})"
    with running(sys.executable, "-c", code, **options) as process:
        yield Job(process, settings.split if settings.peers else "local")


def unpacked_model(settings: Settings) -> Any:
    """Plain transformers, with the values that `--quantize int4` leaves in this split."""
    import transformers

    from experts.models.storage.packing import packable
    from experts.packed import quantize

    model = transformers.AutoModelForCausalLM.from_pretrained(settings.model, dtype=settings.dtype)
    stacked = {name for name, weight in model.named_parameters() if weight.ndim == 3}
    for name, inputs_first in packable(model, stacked).items():
        if name in stacked or settings.split == "blocks":
            weight = model.get_parameter(name).data
            weight = weight.mT if inputs_first else weight
            weight.copy_(quantize(weight, "int4").unpack())
    return model


def continuation(model: Any, name: str) -> str:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    return tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0])


def train(settings: Settings) -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or TRL reports each trainer to the hub
    import datasets
    import peft
    import torch
    import transformers
    import trl

    import experts
    from experts_cli.demo.text import python_documentation

    out = sys.stdout

    def answer(line: str) -> None:
        print(line, file=out, flush=True)
        if not sys.stdin.readline():
            sys.exit()

    class InTurns(transformers.TrainerCallback):
        tokens = 0

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            answer("ready")
            self.began = time.perf_counter()

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                seconds, tokens = time.perf_counter() - self.began, logs["num_tokens"] - self.tokens
                answer(json.dumps({"loss": logs["loss"], "tokens": tokens, "seconds": seconds}))
                self.began, self.tokens = time.perf_counter(), logs["num_tokens"]

    if settings.peers:
        model = experts.RemoteModelForCausalLM.from_pretrained(
            settings.model, dht=experts.connect(settings.peers), remote={"wait_timeout": WAIT_S}
        )
    else:
        model = unpacked_model(settings)
    # Each is longer than `length` tokens, so every step has as many.
    texts = textwrap.wrap(python_documentation(), 7 * settings.length)[:-1]
    transformers.set_seed(0)
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(
                scratch,
                max_steps=settings.steps,
                per_device_train_batch_size=settings.batch,
                per_device_eval_batch_size=settings.batch,
                max_length=settings.length,
                learning_rate=1e-3,
                logging_steps=1,
                save_strategy="no",
                disable_tqdm=True,
                use_cpu=True,
                bf16=settings.dtype == "bfloat16",
            ),
            train_dataset=datasets.Dataset.from_dict({"text": texts[:-HELD_OUT]}),
            eval_dataset=datasets.Dataset.from_dict({"text": texts[-HELD_OUT:]}),
            processing_class=transformers.AutoTokenizer.from_pretrained(settings.model),
            peft_config=peft.LoraConfig(
                r=settings.rank,
                target_modules=[],
                target_parameters=["experts.gate_up_proj", "experts.down_proj"],
                task_type="CAUSAL_LM",
            ),
            callbacks=[InTurns()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        held = [one for one in trainer.model.parameters() if type(one) is torch.nn.Parameter]
        end: dict[str, Any] = {
            "weight_bytes": sum(one.nbytes for one in held if not one.is_meta),
            "adapter_bytes": sum(one.nbytes for one in held if one.requires_grad),
        }
        if settings.output:
            end["before"] = trainer.evaluate()["eval_loss"]
        trainer.train()
        if settings.output:
            end["after"] = trainer.evaluate()["eval_loss"]
            trainer.save_model(settings.output)
            end["text"] = continuation(trainer.model, settings.model)
    answer(json.dumps(end))
