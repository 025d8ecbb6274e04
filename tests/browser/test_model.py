"""The Model tab: from an overflow in fp16 to its node, and from there to an artifact that is right."""

import numpy as np
import onnx
from playwright.sync_api import expect

from tests import narrow_models
from tests.browser.steps import button, download_artifact, link, normal, run_artifact, start_run, wait_for
from tests.webapp.scripts import model

LOUD_AUDIO = """
<ir_version: 9, opset_import: ["": 17]>
loud (float[8,256] pcm) => (float[8,16] y) {
    [spectrum] s = MatMul(pcm, w)
    [square] energy = Mul(s, s)
    [filter] b = MatMul(energy, bands)
    [log] y = Log(b)
}
"""


def test_an_overflow_leads_to_its_node_and_one_click_to_a_right_artifact(page, tmp_path):
    # For inputs of about 1, `s` is in the thousands, which float16 holds, and its square is not.
    w, bands = normal(256, 64) * 100, abs(normal(64, 16)) / 64
    loud = onnx.parser.parse_model(LOUD_AUDIO)
    loud.graph.initializer.extend([onnx.numpy_helper.from_array(w, "w"), onnx.numpy_helper.from_array(bands, "bands")])
    onnx.save(loud, tmp_path / "loud.onnx")
    page.goto("/runs/new")
    page.get_by_label("File", exact=True).set_input_files(tmp_path / "loud.onnx")
    page.get_by_label("Trials").fill("0")
    page.get_by_text("More options").click()
    page.get_by_label("Precision").select_option("fp16")
    button(page, "Start run").click()
    wait_for(page, "Failed")

    finding = page.locator(".finding").filter(has=button(page, "Keep them in float32"))
    link(finding, "Node square").click()
    guilty = page.locator(".box[aria-current]")
    expect(guilty).to_contain_text("Mul")
    expect(guilty).to_contain_text("overflows")
    expect(guilty).to_be_in_viewport()
    expect(page.locator("#tensors tr", has_text="First to overflow")).to_contain_text("energy")

    with page.expect_navigation():
        button(page, "Keep them in float32").click()
    wait_for(page, "Succeeded")
    pcm = normal(8, 256)
    [y] = run_artifact(download_artifact(page, tmp_path / "artifact"), pcm=pcm)
    np.testing.assert_allclose(y, np.log((pcm.astype(float) @ w) ** 2 @ bands), rtol=1e-3)


def test_the_keyboard_opens_a_block_and_reaches_a_node_s_code(page, tmp_path):
    (tmp_path / "blocks.onnx").write_bytes(model())
    start_run(page, tmp_path / "blocks.onnx", 0)
    wait_for(page, "Succeeded")
    page.get_by_role("link", name="Model", exact=True).click()
    page.locator(".box", has_text="4 × block").focus()
    page.keyboard.press("Enter")
    expect(page.locator(".box:focus")).to_contain_text("MatMul")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#node")).to_contain_text("relu0")
    link(page, "Loop IR and code").click()
    expect(page.get_by_role("heading", name="MatMul + Relu + Add, 2x8")).to_be_visible()


def test_a_quantised_model_leads_from_its_fallback_to_the_node_and_its_task(page, tmp_path):
    (tmp_path / "qdq.onnx").write_bytes(narrow_models.qdq(3, odd=(1,)))
    start_run(page, tmp_path / "qdq.onnx", 0)
    wait_for(page, "Succeeded")
    link(page.locator(".finding", has_text="float-fallback"), "Node dense1").click()
    expect(page.locator(".box[aria-current]")).to_contain_text("uint8 64×64")
    expect(page.locator(".box", has_text="DequantizeLinear")).to_have_count(0)
    page.get_by_role("link", name="Type", exact=True).click()
    expect(page.locator(".box[aria-current]")).to_contain_text("fell back")
    link(page, "Show 13 conversions").click()
    expect(page.locator(".box", has_text="DequantizeLinear").first).to_be_visible()
    link(page.locator("#node"), "MatMul").click()
    expect(page.locator("#compute-type")).to_contain_text("float32")
    expect(page.locator(".notice", has_text="Fell back to floats")).to_contain_text("scale varies")
