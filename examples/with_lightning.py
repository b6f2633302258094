"""Choose the checkpoint by the sampled error of the averaged weights."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from plain_loop import Velocity, flow_matching_loss, loader

from fuseval import FlowEvaluator, VelocityField
from fuseval.integrations.lightning import ValidationCallback


class Flow(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Velocity()

    def training_step(self, batch):
        return flow_matching_loss(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


module, saver = Flow(), ModelCheckpoint("checkpoints", monitor="val/rel_l2", save_top_k=-1)
averaging = WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))
validation = ValidationCallback(FlowEvaluator(VelocityField(module.net), loader(64), n_steps=20))
trainer = pl.Trainer(max_epochs=4, callbacks=[validation, averaging, saver], logger=False, enable_progress_bar=False)
trainer.fit(module, loader(512))
for path, error in saver.best_k_models.items():
    print(path, {"rel_l2": float(error)})
