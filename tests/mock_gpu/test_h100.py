"""The GPU's code path, with no GPU. Numerics, streams, pinned memory and NCCL are not exercised."""

import pytest
import torch

from tests.mock_gpu.steps import trace_step

pytestmark = pytest.mark.slow

SHALLOW = ("l16_i21k", "model.depth=2")
# Each copies a value to the host, which must first wait for all of the device's work.
WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal"}


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "model.name=H/14",
        *(
            f"model.position={position} model.position_at={placement}"
            for position in ("learned", "learned_2d", "sincos")
            for placement in ("stem", "every", "shared")
        ),
        "model.position=none",
        "model.position=relative",
        "model.pool=mean",
        "model.qk_norm=true",
        "model.pool=mean model.position=relative",
        "model.layer_scale=1e-5 model.registers=4 model.activation=swiglu model.pool=token_mean",
        "model.position=rope model.key_bias=false model.registers=1 model.pool=distilled",
        "model.pool=attention model.qkv_bias=false model.proj_bias=false model.mlp_bias=false",
        "model.pre_norm=true model.patch_bias=false model.activation=quick_gelu",
        "model.pool=mean model.class_token=true model.last_norm=after_pool",
        "model.registers=4 train.patch_drop=0.5 train.start_resolution=128",
        "model.stride=8",
        "model.stages=[1,1,1]",
        "model.name=R26x1 model.stages=[1,1] model.depth=null model.dropout=0",
        "train.objective=masked_patch model.pre_logits=false",
        *(
            f"model.position={position} train.patch_drop=0.5 train.start_resolution=128"
            for position in ("learned", "learned_2d", "sincos", "relative", "rope")
        ),
        "model.drop_path=0.1",
        "model.drop_path=0.4 model.uniform_drop_path=true model.skip_dropped=true train.loss=bce",
        "augment.mixup=0.5 train.loss=softmax train.label_smoothing=0.1",
        "augment.cutmix=1",
        "train.activation_checkpointing=true",
        "train.activation_checkpointing=selective",
        "train.precision=fp16",
        "train.precision=fp32",
    ],
)
def test_every_variant_runs_forward_and_backward_without_waiting(on_h100, settings):
    step = on_h100(trace_step, *SHALLOW, *settings.split())
    assert step.loss == ("cuda", torch.float32, ())
    assert step.without_gradient == []
    assert not step.operations & WAITS


@pytest.mark.parametrize(
    ("recipe", "images", "tolerance"), [("l16_mae", 128, 0.15), ("l16_dino", 64, 0.15)]
)
def test_objectives_without_labels_run_without_waiting_and_as_planned(
    on_h100, recipe, images, tolerance
):
    step = on_h100(trace_step, recipe, "model.depth=8", images=images, accumulating=True)
    assert step.loss == ("cuda", torch.float32, ())
    assert step.without_gradient == []
    assert not step.operations & WAITS
    assert step.planned_bytes == pytest.approx(step.peak_bytes, rel=tolerance)


@pytest.mark.parametrize("target", ["logits", "features"])
def test_distillation_runs_without_waiting(on_h100, trained, target):
    settings = ["model.depth=2", f"objective.teacher={trained}", f"objective.target={target}"]
    step = on_h100(trace_step, "s16_distill", *settings)
    assert step.without_gradient == []
    assert not step.operations & WAITS


def test_a_tensor_left_on_the_cpu_is_noticed(on_h100):
    with pytest.raises(RuntimeError, match=r"cuda:0.*cpu|cpu.*cuda:0"):
        on_h100(trace_step, *SHALLOW, left_on_cpu="pos_embed")


@pytest.mark.parametrize("settings", ["", "train.attention=cudnn", "model.position=relative"])
def test_no_fused_attention_kernel_gets_a_single_query(on_h100, settings):
    """cuDNN's backward kernel for that case is reported to give NaNs."""
    step = on_h100(trace_step, *SHALLOW, *settings.split())
    assert [queries for _, queries in step.attention] == [197]


def test_nor_does_attention_pooling_give_one_its_single_query(on_h100):
    step = on_h100(trace_step, *SHALLOW, "model.pool=attention")
    assert [queries for _, queries in step.attention] == [196, 196]


def test_fp8_uses_the_scaled_matrix_product(on_h100):
    pytest.importorskip("torchao")
    step = on_h100(trace_step, *SHALLOW, "train.fp8=true")
    assert "_scaled_mm" in step.operations
    assert step.without_gradient == []


@pytest.mark.parametrize("model", ["L/16", "H/14"])
@pytest.mark.parametrize("backend", ["cudnn", "flash", "efficient", "math"])
def test_the_attention_kernel_is_the_one_asked_for(on_h100, model, backend):
    step = on_h100(trace_step, *SHALLOW, f"model.name={model}", f"train.attention={backend}")
    assert {kernel for kernel, _ in step.attention} == {backend} - {"math"}
    assert step.without_gradient == []


@pytest.mark.parametrize(
    ("recipe", "images", "checkpointing", "tolerance"),
    [
        ("l16_i21k", 128, "false", 0.05),
        ("h14_i21k", 64, "false", 0.05),
        ("l16_i21k", 512, "selective", 0.1),
        ("l16_i21k", 512, "true", 0.1),
    ],
)
def test_plan_predicts_the_peak_of_the_activations(
    on_h100, recipe, images, checkpointing, tolerance
):
    setting = f"train.activation_checkpointing={checkpointing}"
    step = on_h100(trace_step, recipe, setting, images=images, accumulating=True)
    assert step.planned_bytes == pytest.approx(step.peak_bytes, rel=tolerance)


@pytest.mark.parametrize(
    "settings",
    [
        "model.activation=swiglu",
        "model.activation=quick_gelu",
        "model.layer_scale=1e-5 model.position=rope model.registers=4",
    ],
)
def test_plan_predicts_the_activations_of_each_option(on_h100, settings):
    words = ["l16_i21k", "model.depth=12", "model.pool=mean", *settings.split()]
    step = on_h100(trace_step, *words, images=256, accumulating=True)
    assert step.planned_bytes == pytest.approx(step.peak_bytes, rel=0.05)


@pytest.mark.parametrize("class_token_only", [False, True], ids=["ordinary", "last"])
@pytest.mark.parametrize("recipe", ["l16_i21k", "h14_i21k"])
def test_the_flagships_blocks_compile_for_sm_90(on_h100, recipe, class_token_only):
    from tests.mock_gpu.compiling import compile_block  # It needs Triton.

    compiled = on_h100(compile_block, recipe, class_token_only)
    forward, _backward = compiled.graphs
    assert any("rand" in operation or "dropout" in operation for operation in forward)
    assert set(compiled.kernels) == {(90, b"\x7fELF")}


@pytest.mark.parametrize("checkpointing", ["true", "selective"])
def test_recomputed_dropout_draws_from_the_generator_that_each_step_seeds(on_h100, checkpointing):
    from tests.mock_gpu.compiling import compile_block

    settings = [f"train.activation_checkpointing={checkpointing}", "model.name=Ti/16"]
    forward, backward = on_h100(compile_block, "l16_i21k", False, *settings).graphs
    assert not any("graphsafe" in operation for operation in forward | backward)
    assert "run_with_rng_state" in backward
