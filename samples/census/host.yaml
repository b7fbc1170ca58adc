name: Income from census records, on a host with no data
model: model.py:build

columns: statistics         # What `edge-sdk analyze` wrote. The label's classes come from it too.
label: target

federation:
  rounds: 30
  devices_per_round: 10
  evaluate_every: 15

evaluation:
  devices: 100              # The host has nothing to score on, so the devices score what they hold back.
