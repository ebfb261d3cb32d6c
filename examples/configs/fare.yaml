# FARE (arXiv:2402.12336) with its published attack and optimizer, on all the tokens that the projector reads.
# Add --model, --dataset_name and --output_dir.
method: fare
epsilon: 4/255  # the paper also trains at 2/255
epsilon_warmup_steps: 0
attack_steps: 10
attack_step_size: 1/255

learning_rate: 1.0e-5
adam_beta1: 0.9
adam_beta2: 0.95
weight_decay: 1.0e-4
max_grad_norm: 0.0
lr_scheduler_type: cosine
warmup_steps: 0.07
num_train_epochs: 2
max_steps: -1
# A batch of 128 in one process. Divide the accumulation by the number of processes.
per_device_train_batch_size: 8
gradient_accumulation_steps: 16
crop_side: 0
tile_share: 0
filter_levels: 0
clean_floor: 0
