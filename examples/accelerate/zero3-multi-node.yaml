# Run the same command on each machine, adding --machine_rank N and --main_process_ip ADDRESS_OF_MACHINE_0.
# output_dir must be on a disk that all machines share.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_multinode_launcher: standard
  zero_stage: 3
  zero3_init_flag: true
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  offload_optimizer_device: none
  offload_param_device: none
mixed_precision: bf16
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
