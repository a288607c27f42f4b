"""Settings that a tool writes into several formats, and that only record how it found the weights."""

AUTO_ROUND_RECORDS = (
    *("autoround_version", "provider", "iters", "lr", "minmax_lr", "amp", "batch_size", "train_bs", "seqlen"),
    *("nsamples", "n_samples", "dataset", "gradient_accumulate_steps", "low_gpu_mem_usage", "scale_dtype"),
    *("enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "use_quant_input", "data_type"),
    *("quant_block_list", "to_quant_block_names", "block_name_to_quantize", "supported_types", "regex_config"),
)
