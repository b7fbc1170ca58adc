name: Income from census records, on a host with no data
model: model.py:build

columns: statistics         # What `edge-sdk analyze` wrote. The label's classes come from it too.
label: target

train:
  components:
    - {type: Trainer.DLTrainer, name: trainer, args: {lr: 0.1}}

federation:
  rounds: 60
  devices_per_round: 10
  evaluate_every: 20

evaluation:
  devices: 100              # The host has nothing to score on, so the devices score what they hold back.
