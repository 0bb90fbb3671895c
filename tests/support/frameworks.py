"""Small real trainings under Hugging Face's Trainer, Lightning and Accelerate.

Each ends by printing, as JSON, its weights and how it was trained.
"""

_START = """
import json, sys, torch
from torch import nn
from torch.utils.data import DataLoader
torch.manual_seed(0)
rows = [{"x": x, "labels": int(x.sum() > 0)} for x in torch.randn(64, 3, 5, 5)]
seen = {}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.all = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout(), nn.Flatten(), nn.Linear(36, 2))
    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.all(x), labels)}
def note(optimizer, *_):
    if type(optimizer).__module__.startswith("torch."):
        seen.update(optimizer=type(optimizer).__name__, fused=optimizer.param_groups[0]["fused"])
sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(note)
"""
_END = """
seen.update(matmul=torch.get_float32_matmul_precision(), compiled=bool(model._compiled_call_impl))
print(json.dumps(seen | {"weights": nn.utils.parameters_to_vector(model.parameters()).tolist()}))
"""
_BODIES = {
    "transformers": """
from transformers import Trainer, TrainingArguments
model = Net()
args = TrainingArguments("o", optim="sgd", dataloader_num_workers=1, dataloader_prefetch_factor=2)
args.learning_rate, args.num_train_epochs = 0.1, int(sys.argv[1])
trainer = Trainer(model, args, train_dataset=rows)
trainer.train()
seen["workers"] = args.dataloader_num_workers
""",
    "lightning": """
import lightning as L
class Task(L.LightningModule):
    def training_step(self, batch):
        return self.net(**batch)
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), eps=1e-3)
task = Task()
task.net = model = Net()
loader = DataLoader(rows, 8, shuffle=True, num_workers=1, prefetch_factor=2)
trainer = L.Trainer(max_epochs=int(sys.argv[1]), precision="bf16-mixed", gradient_clip_val=1)
trainer.fit(task, loader)
seen["workers"] = loader.num_workers
""",
    "accelerate": """
from accelerate import Accelerator
accelerator, model = Accelerator(), Net()
loader = DataLoader(rows, 8, shuffle=True, num_workers=1, prefetch_factor=2)
optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for batch in (batch for _ in range(int(sys.argv[1])) for batch in loader):
    optimizer.zero_grad()
    accelerator.backward(model(**batch)["loss"])
    optimizer.step()
seen["workers"] = loader.num_workers
""",
}
SCRIPTS = {name: _START + body + _END for name, body in _BODIES.items()}
