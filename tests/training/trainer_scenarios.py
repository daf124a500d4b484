"""Runs Lightning, Accelerate and the Hugging Face Trainer as one rank, and writes the row ids of each batch as JSON.

test_trainers.py starts it. All scenarios share the process, because the imports take longer than the training.
"""

import json
import os
import sys
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

import tfrex

BATCH_SIZE, EPOCH_COUNT = 4, 3
DIRECTORY = Path(sys.argv[1])
RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
TRAIN_DATASET, VALIDATION_DATASET = tfrex.open(DIRECTORY / "train"), tfrex.open(DIRECTORY / "validation")


def create_train_loader(batch_size=BATCH_SIZE):
    return tfrex.torch.Loader(TRAIN_DATASET, batch_size)


def create_validation_loader(shuffle=False):
    return tfrex.torch.Loader(VALIDATION_DATASET, BATCH_SIZE, shuffle)


def synchronize_ranks():
    if WORLD_SIZE > 1:
        torch.distributed.barrier()


def capture_error(function):
    try:
        function()
    except (TypeError, ValueError) as error:
        return str(error)
    return None


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.train_batches = []

    def forward(self, ids, labels):
        if self.training:
            self.train_batches.append(ids.tolist())
        return {"loss": (self.weight - labels).square().mean(), "logits": ids}


class LightningModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.validation_batches = Model(), []

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validation_batches.append(batch["ids"].tolist())

    def predict_step(self, batch):
        return batch["ids"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def create_lightning_trainer(**options):
    return lightning.Trainer(
        accelerator="cpu",
        devices=WORLD_SIZE,
        logger=False,
        enable_checkpointing="callbacks" in options,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def run_lightning(name, checkpoint_options, train_loader=None, has_validation=True, **options):
    def fit(loader, checkpoint=None, **extra_options):
        model = LightningModel()
        validation_loader = create_validation_loader() if has_validation else None
        create_lightning_trainer(**options, **extra_options).fit(model, loader, validation_loader, ckpt_path=checkpoint)
        return model

    callback = ModelCheckpoint(DIRECTORY / name, "{step}", save_top_k=-1, **checkpoint_options)
    model = fit(create_train_loader() if train_loader is None else train_loader, callbacks=[callback])
    synchronize_ranks()
    resumed = {
        path.stem.removeprefix("step="): fit(create_train_loader(), path).model.train_batches
        for path in sorted((DIRECTORY / name).iterdir())
    }
    return {"train": model.model.train_batches, "validation": model.validation_batches, "resumed": resumed}


def resume_lightning_with_batch_size(batch_size):
    """Resume the checkpoints of the first two epochs of the scenario `lightning`."""
    resumed = {}
    for step in range(1, 7):
        model, checkpoint = LightningModel(), DIRECTORY / "lightning" / f"step={step}.ckpt"
        trainer = create_lightning_trainer(max_epochs=EPOCH_COUNT)
        trainer.fit(model, create_train_loader(batch_size), create_validation_loader(), ckpt_path=checkpoint)
        resumed[step] = model.model.train_batches
    return resumed


def run_accelerate(name, resume_style):
    def train(step=0):
        accelerator, model = accelerate.Accelerator(cpu=True), Model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        prepared_model, optimizer, loader = accelerator.prepare(model, optimizer, create_train_loader())
        is_resumed = step > 0
        if is_resumed:
            accelerator.load_state(DIRECTORY / name / str(step))
        first_epoch, skipped_count = divmod(step, len(loader))
        if resume_style == "set_epoch":
            first_epoch = loader.epoch
        elif resume_style == "skip_in_saved_epoch" and is_resumed and not skipped_count:
            first_epoch, skipped_count = first_epoch - 1, len(loader)
        for epoch in range(first_epoch, EPOCH_COUNT):
            batches = loader
            if resume_style == "set_epoch":
                loader.set_epoch(epoch)
            elif resume_style.startswith("skip") and is_resumed and epoch == first_epoch:
                batches = accelerator.skip_first_batches(loader, skipped_count)
            for batch in batches:
                accelerator.backward(prepared_model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                if not is_resumed:
                    accelerator.save_state(DIRECTORY / name / str(step))
        return model.train_batches

    batches = train()
    synchronize_ranks()
    return {"train": batches, "resumed": {step: train(step) for step in range(1, len(batches) + 1)}}


def gather_with_accelerate(shuffle):
    accelerator = accelerate.Accelerator(cpu=True)
    loader = accelerator.prepare(create_validation_loader(shuffle))
    with torch.set_grad_enabled(not shuffle):
        return torch.cat([accelerator.gather_for_metrics(batch["ids"]) for batch in loader]).tolist()


def record_gradient_synchronization():
    accelerator, flags = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=100), []
    model, loader = accelerator.prepare(Model(), create_train_loader())
    for _ in loader:
        with accelerator.accumulate(model):
            flags.append(accelerator.sync_gradients)
    return flags


def record_accelerate_devices():
    """Use the meta device in place of a GPU."""
    accelerator, state = accelerate.Accelerator(cpu=True), accelerate.state.AcceleratorState()
    original_device, state.device = state.device, torch.device("meta")
    loaders = {
        "prepared": accelerator.prepare(create_train_loader()),
        "skipped": accelerator.skip_first_batches(accelerator.prepare(create_train_loader()), 1),
        "placement_disabled": accelerator.prepare(create_train_loader(), device_placement=[False]),
    }
    state.device = original_device
    return {name: next(iter(loader))["ids"].device.type for name, loader in loaders.items()}


def prepare_with_split_batches():
    configuration = accelerate.DataLoaderConfiguration(split_batches=True)
    accelerate.Accelerator(cpu=True, dataloader_config=configuration).prepare(create_train_loader())


class PreparingTrainer(tfrex.torch.Trainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(self.train_dataset)

    def get_eval_dataloader(self, eval_dataset=None):
        return self.accelerator.prepare(self.eval_dataset)


def create_transformers_trainer(trainer_class, name, validation_ids=None, shuffle_validation=False, **options):
    def compute_metrics(prediction):
        validation_ids.append(prediction.predictions.tolist())
        return {}

    arguments = transformers.TrainingArguments(
        DIRECTORY / name,
        use_cpu=True,
        num_train_epochs=EPOCH_COUNT,
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        eval_strategy="epoch",
        report_to="none",
        disable_tqdm=True,
        **{"save_strategy": "no", **options},
    )
    return trainer_class(
        Model(),
        arguments,
        train_dataset=create_train_loader(),
        eval_dataset=create_validation_loader(shuffle_validation),
        compute_metrics=None if validation_ids is None else compute_metrics,
    )


def run_transformers(name, trainer_class, **options):
    validation_ids, resumed = [], {}
    trainer = create_transformers_trainer(
        trainer_class, name, validation_ids, save_strategy="steps", save_steps=1, **options
    )
    trainer.train()
    synchronize_ranks()
    for step in range(1, trainer.state.global_step + 1):
        resumed_trainer = create_transformers_trainer(trainer_class, name, **options)
        resumed_trainer.train(str(DIRECTORY / name / f"checkpoint-{step}"))
        resumed[step] = resumed_trainer.model.train_batches
    return {"train": trainer.model.train_batches, "validation": validation_ids, "resumed": resumed}


def run_scenarios():
    early_loader = create_train_loader()
    if WORLD_SIZE > 1:
        torch.distributed.init_process_group("gloo", f"file://{DIRECTORY}/store", rank=RANK, world_size=WORLD_SIZE)
    every_step, step_count = {"every_n_train_steps": 1}, EPOCH_COUNT * len(early_loader)
    results = {
        "lightning": run_lightning("lightning", every_step, early_loader, max_epochs=EPOCH_COUNT),
        "lightning_max_steps": run_lightning("max_steps", every_step, has_validation=False, max_steps=step_count),
        "lightning_epoch_end": run_lightning("epoch_end", {}, max_epochs=EPOCH_COUNT),
        "lightning_mid_epoch_validation": run_lightning("mid_epoch", {}, max_epochs=EPOCH_COUNT, val_check_interval=2),
        "lightning_smaller_batches": resume_lightning_with_batch_size(2),
        "lightning_larger_batches": resume_lightning_with_batch_size(6),
        "accelerate_gathered": gather_with_accelerate(shuffle=False),
        "accelerate_gathered_shuffled": gather_with_accelerate(shuffle=True),
        "accelerate_synchronization": record_gradient_synchronization(),
        "accelerate_devices": record_accelerate_devices(),
        "accelerate_split_batches": capture_error(prepare_with_split_batches),
    }
    for style in ("state", "set_epoch", "skip", "skip_in_saved_epoch"):
        results[f"accelerate_{style}"] = run_accelerate(f"accelerate_{style}", style)
    results["lightning_predictions"] = create_lightning_trainer().predict(LightningModel(), create_validation_loader())
    results["transformers"] = run_transformers("transformers", tfrex.torch.Trainer)
    results["transformers_prepared"] = run_transformers("prepared", PreparingTrainer, shuffle_validation=True)
    results["transformers_accumulation"] = run_transformers(
        "accumulation", tfrex.torch.Trainer, gradient_accumulation_steps=2
    )
    prediction = create_transformers_trainer(tfrex.torch.Trainer, "predict").predict(create_validation_loader())
    results["transformers_predictions"] = prediction.predictions.tolist()
    results["transformers_as_dataset"] = capture_error(create_transformers_trainer(transformers.Trainer, "error").train)
    (DIRECTORY / f"rank{RANK}.json").write_text(json.dumps(results))
    if WORLD_SIZE > 1:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_scenarios()
