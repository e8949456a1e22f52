dataset: aienergyscore
n: 4
max_new_tokens: 6
sweep:
  batch_size: [1, 2]
quality: {max_divergence: 30%}
budget: {energy_per_token: 10 J}
