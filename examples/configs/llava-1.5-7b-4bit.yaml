# One 24 GiB GPU: a 4-bit language model under a float32 tower. Add --dataset_name.
model_name_or_path: llava-hf/llava-1.5-7b-hf
output_dir: llava-1.5-7b-adpo
dtype: bfloat16
load_in_4bit: true
epsilon: 4/255
weight_decay: 1.0e-4
per_device_train_batch_size: 4
gradient_accumulation_steps: 8
max_steps: 20000
dataloader_num_workers: 4
save_steps: 500
save_total_limit: 2
