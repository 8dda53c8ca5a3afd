from support.frameworks import preload

preload("frameworks.megatron.job", TORCHDYNAMO_DISABLE="1", CUDA_DEVICE_MAX_CONNECTIONS="1")
