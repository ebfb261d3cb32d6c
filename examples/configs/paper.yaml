# AdPO as published (arXiv:2504.01735): the loss is Eq. 6 and nothing more. It can collapse; see docs/method.md.
# Add --model, --dataset_name and --output_dir.
epsilon: 2/255  # the paper also trains at 4/255
epsilon_warmup_steps: 0
attack_steps: 10
attack_step_size: 1/255
attack_objective: features
pair_every: 1
prompt: What is the content of the image?
max_completion_length: 32
chosen_from: policy
mask_ties: false
loss_type: [sigmoid]
beta: 0.1
lm_weight: 1.0
lm_token_weighting: false
feature_weight: 0.0

learning_rate: 1.0e-5
adam_beta1: 0.9
adam_beta2: 0.999
weight_decay: 1.0e-4
warmup_steps: 0
num_train_epochs: 2
max_steps: -1
# A batch of 128 in one process. Divide the accumulation by the number of processes.
per_device_train_batch_size: 8
gradient_accumulation_steps: 16
crop_side: 0
tile_share: 0
filter_levels: 0
clean_floor: 0
