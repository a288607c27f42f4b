"""Which tests wait for the weekly run, and which `.ci/run` repeats on the oldest releases that we support.

Both tables go by a test's name, and give the cases that are picked, as globs of their ids.
"""

from fnmatch import fnmatchcase

ALL, NONE = ["*"], []

# These cases run at every push. The others repeat them, or check a compiler, and are marked `slow`.
AT_EVERY_PUSH = {
    "calibration/test_calibration.py::test_calibration_beats_no_calibration_on_new_inputs": ["llama", "gpt*", "*moe"],
    "calibration/test_effort.py::test_best_needs_no_data_and_keeps_the_norms_in_bfloat16": ["llama", "bert", "mixtral"],
    "checkpoints/test_saving_over.py::test_random_interrupts": ["8"],
    "cli/test_processes.py::test_a_kill_never_leaves_a_wrong_output_and_the_next_run_finishes_it": ["1"],
    "cli/test_ranks.py::test_a_killed_rank_ends_the_job_and_other_ranks_resume_it": ["0-*", "3-*"],
    "cli/test_ranks.py::test_each_launcher": NONE,
    "cli/test_ranks.py::test_ranks_give_what_one_process_does": ["default", "experts", "fast", "few samples"],
    "cli/test_plan.py::test_its_sizes_are_those_of_the_files": ["gemma2-*", "mixtral-*", "*-mlx", "*-llama.cpp"],
    "cli/test_running.py::test_lm_eval_scores_the_packed_model": NONE,
    "decode/test_replay.py::test_a_compiled_model_runs_its_blocks_as_written": ["*aot_eager"],
    "decode/test_replay.py::test_a_growing_cache_passes_between_eager_and_compiled_steps": ["mistral*"],
    "exporters/test_gguf_architectures.py::test_it_gives_the_float_files_outputs_as_nearly_as_llama_quantize": [
        "qwen3_5_moe_text",
        "bert",
    ],
    "exporters/test_mlx.py::test_the_command_writes_in_one_step_what_mlx_lm_generates_our_tokens_from": [
        "granitemoe",
        "smollm3",
        "olmoe",
    ],
    "formats/test_fp4.py::test_calibration_gains_and_quantize_agrees_with_a_load": ["nvfp4"],
    "gpu/test_graph_hazards.py::test_a_change_between_calls_is_followed": ["new data", "an attribute", "*in place"],
    "gpu/test_graph_hazards.py::test_a_window_over_padded_prompts": ["True-9", "False-3"],
    "gpu/test_graphs.py::test_families": ["llama", "gemma2", "gpt2", "qwen3_moe", "qwen2_5_vl"],
    "gpu/test_graphs.py::test_schemes_and_dtypes": ["config0-*", "config2-*"],
    "gpu/test_graphs.py::test_the_other_families_say_why_not": ["mamba", "bloom", "bart"],
    "gpu/test_memory.py::test_auto_leaves_room_for_calibration": ["llama"],
    "gpu/test_memory.py::test_floats_that_do_not_fit_take_no_host_memory": ["cast"],
    "gpu/test_models.py::test_every_method": ["hqq", "awq", "fp8 static"],
    "gpu/test_models.py::test_experts": ["hqq"],
    "gpu/test_models.py::test_offloaded_layers": ["disk-*"],
    "gpu/test_models.py::test_tf32_changes_no_checkpoint_and_is_restored": ["high"],
    "gpu/test_models.py::test_the_built_in_text_gains_as_much_as_on_the_cpu": ["llama-balanced"],
    "gpu/test_models.py::test_two_devices": ["hqq-*"],
    "gpu/test_other_makes.py::test_they_quantize_as_the_cpu_does_and_say_once_what_is_quicker": ["*-hqq-*", "xpu-fp8*"],
    "integrations/test_real_models.py::test_flan_t5_translates": NONE,
    "integrations/test_real_models.py::test_smolvlm_describes_a_picture": NONE,
    "kernels/test_c_paths.py::test_arm_with_and_without_dot_products": NONE,
    "kernels/test_c_paths.py::test_avx512_on_portable_intrinsics": NONE,
    "kernels/test_c_paths.py::test_built_with_clang": NONE,
    "kernels/test_c_paths.py::test_it_compiles_for_windows_and_macos_and_needs_no_runtime": NONE,
    "kernels/test_c_paths.py::test_the_installed_module_loads_on_older_processors": NONE,
    "kernels/test_c_paths.py::test_the_module_under_the_sanitizers_on_real_tensors_and_on_junk": NONE,
    "kernels/test_launches.py::test_a_compiled_moe_holds_its_routing_and_both_projections": NONE,
    "kernels/test_triton_builds.py::test_compiled_launches_are_given_the_right_arguments": ["direct"],
    "kernels/test_triton_builds.py::test_default_plans_compile_well": ["sm_90"],
    "kernels/test_tuning.py::test_every_candidate_for_every_gpu_gives_the_product": NONE,
    "model/test_families.py::test_lm_head_bits": ["*-4"],
    "model/test_trellis.py::test_every_family_calibrates_saves_and_reloads": ["gpt*", "granitemoe", "llava", "t5"],
    "model/test_trellis.py::test_it_beats_integers_of_more_bits_and_each_effort_gains": ["llama"],
    "nn/test_module.py::test_compile_has_no_graph_break": ["llama-config0", "mixtral-*"],
    "quantization/test_max_size.py::test_it_lands_just_under_its_limit": ["gemma", "mixtral"],
}

# These lean most on torch, Triton and transformers, and are marked `oldest`. A file's name stands for all its tests.
ON_THE_OLDEST = {
    "calibration/test_effort.py::test_the_default_beats_fast_and_changes_no_norm": ["llama", "mixtral"],
    "checkpoints/test_saving.py::test_we_reload_it_exactly": ALL,
    "decode/test_lm_head.py": ALL,
    "exporters/test_gguf_templates.py::test_what_a_converter_does_to_weights": ALL,
    "formats/test_other_tools.py::test_what_a_release_wrote_still_opens": ALL,
    "gpu/test_graphs.py::test_families": ["llama", "qwen3_moe"],
    "gpu/test_models.py::test_every_method": ["hqq"],
    "integrations/test_peft.py": ALL,
    "integrations/test_pipelines.py": ALL,
    "kernels/test_triton_builds.py::test_compiled_launches_are_given_the_right_arguments": ["direct"],
    "model/test_families.py::test_quantize_run_save_and_reload": ["llama", "gpt*", "*moe", "llava", "whisper", "bert"],
    "model/test_trellis.py::test_every_family_calibrates_saves_and_reloads": ["granitemoe"],
    "nn/test_module.py::test_compile_has_no_graph_break": ["llama-config0"],
    "quantization/test_quantized_sources.py::test_every_way_in_gives_what_a_float_copy_does": ["fp8*", "mxfp4*"],
    "utils/test_compat.py": ALL,
}


def marks_of(file, name, case):
    def is_picked(globs):
        return any(fnmatchcase(case, glob) for glob in globs)

    test = f"{file}::{name}"
    if not is_picked(AT_EVERY_PUSH.get(test, ALL)):
        return ["slow"]
    return ["oldest"] if is_picked(ON_THE_OLDEST.get(test) or ON_THE_OLDEST.get(file, NONE)) else []
