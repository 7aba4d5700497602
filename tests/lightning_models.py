import lightning
import torch
from torch.nn import functional

from tests.kept_models import Gan, mlp, note


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        loss = functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        note(step=self.global_step, lr=self.optimizers().param_groups[0]["lr"], loss=float(outputs["loss"]))

    def configure_optimizers(self):
        optimizer = torch.optim.NAdam(self.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Adversaries(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.gan, self.automatic_optimization = Gan(), False

    def training_step(self, real):
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            self.toggle_optimizer(optimizer)
            fake = self.gan.critic(self.gan.generator(torch.randn(len(real), 4)))
            self.manual_backward(
                (functional.softplus(sign * fake) + functional.softplus(-self.gan.critic(real))).mean()
            )
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return torch.optim.SGD(self.gan.critic.parameters(), 0.1), torch.optim.Adam(self.gan.generator.parameters())
