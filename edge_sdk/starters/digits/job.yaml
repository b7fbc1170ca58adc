name: Handwritten digits (synthetic split into devices)
model: model.py:build

data:
  # The demo adds `path` and `test_path`, as arrays. Each device sees its own uneven mix of the digits.
  partition: {type: dirichlet, clients: 50, alpha: 1.0}

train:
  components:
    - type: Trainer.DLTrainer
      name: trainer
      args: {epoch: 3, batch_size: 10, optimizer: "@sgd"}
    - {type: Optimizer.SGD, name: sgd, args: {lr: 0.05, momentum: 0.9}}
    - {type: Handler.StatsKeeper, name: stats}
  handlers: ["@stats"]
  out_filters: ["@stats"]

federation:
  rounds: 50
  devices_per_round: 20
  evaluate_every: 1
