dataset: prompts.jsonl
n: all
sweep:
  batch_size: [1, 2]
fail: {energy_per_token: 100000%}
