name: A keyboard's language model, by speaker (SmolLM2 on Tiny Shakespeare)

model:
  build: model.py:build
  args: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct, rank: 8}
  frozen_dtype: int8

objective: model            # Hugging Face's own loss, which predicts each token from those before it

device:
  max_memory: 400MB

train:
  components:
    - type: Trainer.DLTrainer
      name: trainer
      args: {batch_size: 2, optimizer: "@adamw", max_grad_norm: 1.0}
    - {type: Optimizer.AdamW, name: adamw, args: {lr: 0.002}}

data:                       # python -m samples.keyboard writes these
  path: train.npz
  features: [input_ids]
  label: labels
  client: speaker
  test_path: test.npz       # speakers whom no device has heard

federation:
  rounds: 10
  devices_per_round: 2
  evaluate_every: 10

evaluation:
  metrics: [perplexity]

emulator:
  workers: 1
