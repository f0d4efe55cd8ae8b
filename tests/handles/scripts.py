"""Training scripts that know nothing of remote experts. Each takes `build`, which makes its model.

Each trains past a checkpoint, resumes from that in a new model and optimizer, and returns all that it saw.
"""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.handles.network import rows

TRAINING, EVALUATION = rows(32, seed=0), rows(8, seed=1)
CLIP = 0.3


def weights_of(model):
    return copy.deepcopy(dict(model.state_dict()))


@torch.no_grad()
def evaluate(model):
    model.eval()
    losses = [model(**batch)["loss"] for batch in DataLoader(EVALUATION, 4)]
    model.train()
    return losses


def plain_loop(build, folder):
    def run(resume):
        model, seen = build(), []
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=12)
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        for name, state in torch.load(folder / "0.pt").items() if resume else ():
            parts[name].load_state_dict(state)
        for epoch in range(resume, 2):
            for at, batch in enumerate(DataLoader(TRAINING, 4), 1):
                (model(**batch)["loss"] / 2).backward()
                if at % 2 == 0:
                    seen.append(nn.utils.clip_grad_norm_(model.parameters(), CLIP))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            seen += evaluate(model)
            torch.save({name: part.state_dict() for name, part in parts.items()}, folder / f"{epoch}.pt")
        return weights_of(model), optimizer.state_dict()["state"], seen

    return run(resume=False), run(resume=True)


def transformers_trainer(build, folder):
    from transformers import Trainer, TrainingArguments

    def run(saved):
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            learning_rate=1e-2,
            weight_decay=0.1,
            max_grad_norm=CLIP,
            num_train_epochs=2,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=3,
            save_steps=3,
            load_best_model_at_end=True,
        )
        trainer = Trainer(build(), arguments, train_dataset=TRAINING, eval_dataset=EVALUATION)
        trainer.train(saved)
        seen = [
            log[key] for log in trainer.state.log_history for key in ("grad_norm", "eval_loss") if key in log
        ]
        seen += [trainer.evaluate()["eval_loss"], trainer.get_num_trainable_parameters()]
        return weights_of(trainer.model), trainer.optimizer.state_dict()["state"], seen

    return run(None), run(str(folder / "checkpoint-3"))


def lightning_trainer(build, folder, averaging=False):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
    from lightning.pytorch.utilities import grad_norm

    seen = []

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = build()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def validation_step(self, batch):
            seen.append(self.model(**batch)["loss"].item())

        def on_before_optimizer_step(self, optimizer):
            seen.append({name: norm.item() for name, norm in grad_norm(self, 2).items()})

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def run(saved):
        trainer = lightning.Trainer(
            accelerator="cpu",
            precision="64-true",
            default_root_dir=folder,
            max_epochs=2,
            gradient_clip_val=CLIP,
            accumulate_grad_batches=2,
            callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1), *[WeightAveraging()] * averaging],
        )
        task = Task()
        trainer.fit(task, DataLoader(TRAINING, 4), DataLoader(EVALUATION, 4), ckpt_path=saved)
        trainer.validate(task, DataLoader(EVALUATION, 4))
        return weights_of(task), trainer.optimizers[0].state_dict()["state"]

    return run(None), run(folder / "epoch=0.ckpt"), seen


def accelerate_loop(build, folder):
    from accelerate import Accelerator

    def run(resume):
        accelerator, model, seen = Accelerator(cpu=True, gradient_accumulation_steps=2), build(), []
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
        model, optimizer, batches, scheduler = accelerator.prepare(
            model, optimizer, DataLoader(TRAINING, 4, shuffle=True), scheduler
        )
        if resume:
            accelerator.load_state(folder / "0")
        for epoch in range(resume, 2):
            for batch in batches:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch)["loss"])
                    if accelerator.sync_gradients:
                        seen.append(accelerator.clip_grad_norm_(model.parameters(), CLIP))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            seen += evaluate(model)
            accelerator.save_state(folder / str(epoch))
        return weights_of(model), optimizer.state_dict()["state"], seen

    torch.manual_seed(0)
    return run(resume=False), run(resume=True)


def data_parallel(build, folder):
    """For each of two ranks. Their batches are so small that they reach different experts."""
    rank = torch.distributed.get_rank()
    batches = DataLoader(TRAINING[rank::2], 2)

    def run(resume):
        model, seen = build(), []
        saved = torch.load(folder / "0.pt") if resume else None
        if rank == 0:
            pretrained = {key: 0.9 * value for key, value in model.state_dict().items()}
            model.load_state_dict(saved["model"] if resume else pretrained)
        wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        optimizer = torch.optim.AdamW(wrapped.parameters(), 1e-2)
        if resume:
            optimizer.load_state_dict(saved["optimizer"])
        for epoch in range(resume, 2):
            pairs = iter(batches)
            for first, second in zip(pairs, pairs, strict=True):
                with wrapped.no_sync():
                    wrapped(**first)["loss"].backward()
                wrapped(**second)["loss"].backward()
                if rank == 0:
                    grads = {name: one.grad for name, one in model.named_parameters()}
                    seen.append(
                        {name: (grad.norm(), grad.max()) for name, grad in grads.items() if grad is not None}
                    )
                seen.append(nn.utils.clip_grad_norm_(wrapped.parameters(), CLIP))
                optimizer.step()
                if rank == 0:
                    seen.append([one.grad.norm() for one in model.parameters() if one.grad is not None])
                optimizer.zero_grad(set_to_none=epoch == 0)
            if rank == 0:
                seen += evaluate(model)
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state, folder / f"{epoch}.pt")
            torch.distributed.barrier()
        return weights_of(model), optimizer.state_dict()["state"], seen

    return run(resume=False), run(resume=True)


def data_parallel_with_extras(build, folder):
    """Reentrant checkpoints, two optimizers, a loss that overflows on one rank, and a moving average."""
    rank, parts, seen = torch.distributed.get_rank(), build(), []

    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = checkpoint(layer, x, use_reentrant=True) if x.requires_grad else layer(x)
            return x

    wrapped = nn.parallel.DistributedDataParallel(Checkpointed(parts.stem, parts.block, parts.head))
    averaged, scaler = torch.optim.swa_utils.AveragedModel(wrapped), torch.amp.GradScaler("cpu")
    optimizers = [torch.optim.Adam([p for p in wrapped.parameters() if p.ndim == ndim]) for ndim in (1, 2)]
    for step, batch in enumerate(DataLoader(TRAINING[rank::2], 4)):
        loss = (wrapped(batch["x"]) - batch["labels"]).square().mean()
        scaler.scale(loss * (torch.inf if (step, rank) == (1, 1) else 1)).backward()
        if step == 2:
            optimizers[0].zero_grad(set_to_none=False)
            seen += [one.grad.clone() for one in wrapped.parameters() if rank == 1]
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
            if rank == 0 and step != 1:
                seen.append([one.grad.norm() for one in wrapped.parameters() if one.grad is not None])
        scaler.update()
        averaged.update_parameters(wrapped)
    return weights_of(wrapped), weights_of(averaged), scaler.get_scale(), seen
