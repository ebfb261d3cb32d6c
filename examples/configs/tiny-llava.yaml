# Train small, deploy large: a 1.4B LLaVA in transformers' format on LLaVA-1.5's tower (CLIP ViT-L/14 at 336 px).
# Add --dataset_name. Then: trl-adpo transplant --encoder tiny-llava-adpo --model llava-hf/llava-1.5-7b-hf ...
model_name_or_path: bczhou/tiny-llava-v1-hf
processor_name_or_path: llava-hf/llava-1.5-7b-hf  # the same vocabulary and prompt format, with a chat template
output_dir: tiny-llava-adpo
epsilon: 4/255
weight_decay: 1.0e-4
per_device_train_batch_size: 16
max_steps: 20000
dataloader_num_workers: 4
save_steps: 500
save_total_limit: 2
