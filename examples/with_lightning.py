"""Node classification under Lightning, on every GPU: python examples/with_lightning.py"""

import os

import lightning
import torch
from common import CLASSES, WIDTH, Sage, build_store
from torch.nn.functional import cross_entropy

import featstore as fs


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Sage(WIDTH, 64, CLASSES)

    def setup(self, stage: str) -> None:
        self.store = fs.share(build_store() if self.local_rank == 0 else None)

    def loader(self, split: str, shuffle: bool) -> fs.NeighborLoader:
        # Lightning keeps its ranks in step during validation too, so both splits are "equal".
        options = {"features": ["feat"], "labels": "label", "shard": "equal", "shuffle": shuffle}
        return fs.NeighborLoader(self.store, self.store[split], [10, 10], 256, **options)

    def train_dataloader(self) -> fs.NeighborLoader:
        return self.loader("train_ids", shuffle=True)

    def val_dataloader(self) -> fs.NeighborLoader:
        return self.loader("test_ids", shuffle=False)

    def training_step(self, batch: fs.Batch) -> torch.Tensor:
        return cross_entropy(self.model(batch["feat"], batch.blocks), batch.labels)

    def validation_step(self, batch: fs.Batch) -> None:
        right = self.model(batch["feat"], batch.blocks).argmax(1) == batch.labels
        self.log("accuracy", right.float().mean(), batch_size=batch.num_seeds, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=os.environ.get("LOCAL_WORLD_SIZE", "auto"),  # it also runs under torchrun
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Classifier())
    if trainer.is_global_zero:
        print(f"accuracy {trainer.callback_metrics['accuracy']:.3f}")
