open_gpu: object
