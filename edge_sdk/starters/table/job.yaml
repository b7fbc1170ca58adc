# yaml-language-server: $schema=job.schema.json
# Train it:    edge-sdk emulate job.yaml --out runs/first
# Package it:  edge-sdk package job.yaml -o activity.edge
# Any key can be set for one command, as in --set federation.rounds=60. Paths are relative to this file.

name: Activity from made-up sensor readings
seed: 0                       # decides the starting weights, the cohorts and the shuffling

model:
  build: model.py:build       # a callable that returns a torch.nn.Module
  args: {features: 4, classes: 4}

train: train_config.json      # what each device does: epochs, optimizer, loss, transforms, privacy

data:                         # for emulation; real phones bring their own
  path: data.csv              # a table, or an .npz of arrays
  label: activity             # text becomes class numbers, in sorted order
  client: phone               # the column that names each row's device
  # partition: {type: iid, clients: 40}   # in place of `client`, when no column does; also dirichlet, shards
  # features: [motion, cadence]           # by default all other columns, stacked into one vector and not rescaled
  # columns: auto                         # standardises numbers, and encodes categories, dates and gaps
  test_fraction: 0.2          # the share of devices held out for scoring; or test_path: held_out.csv

federation:
  rounds: 30                  # raise it and run the same command to train on from where the run ended
  devices_per_round: 8
  evaluate_every: 2           # and always at the end

# emulator: {workers: 2}      # the most processes to use; the trained model does not depend on it
