# A short run that shows the whole job on a real model without a GPU. It is far too short to make the model robust.
# Add --dataset_name.
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
epsilon: 4/255
per_device_train_batch_size: 2
max_steps: 4
logging_steps: 1
