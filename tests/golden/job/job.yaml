name: golden
model: model.py:build
data: {path: rows.csv, label: side, client: owner, test_path: rows.csv}
federation: {rounds: 2, devices_per_round: 2}
train:
  components:
    - {type: Trainer.DLTrainer, name: trainer, args: {batch_size: 4, optimizer: "@adam"}}
    - {type: Optimizer.Adam, name: adam}
    - {type: Filter.DP, name: dp, args: {clip_norm: 0.01}}
  out_filters: ["@dp"]
