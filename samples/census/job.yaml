name: Income from census records
model: model.py:build

data:                       # python -m samples.census writes this
  path: adult.csv
  label: target
  columns: auto             # The run's folder gets the proposal, as columns.yaml.
  partition: {type: iid, clients: 100}
  test_fraction: 0.2

federation:
  rounds: 20
  evaluate_every: 5

evaluation:
  metrics: [auc]
