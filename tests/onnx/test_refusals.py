"""Each cause of a refusal is given once, with one cut, and that cut imports."""

from tests.onnx.models import model, normal, read

SIGNAL = "(float[1, 16, 1] x, int64 step) => (y)"  # the shape of its STFT depends on the step


def followed(proto, **options):
    """The one proposed cut, and the reading with it."""
    (fix,) = [found.fix for found in read(proto, **options).findings if found.fix and found.code == "unsupported"]
    return fix.options, read(proto, **options | fix.options)


def test_nodes_with_one_cause_share_a_finding_and_the_cut_is_given_once():
    draws = " ".join(f"[draw{n}] r{n} = Bernoulli(a)" for n in range(23))
    total = ", ".join(f"r{n}" for n in range(23))
    proto = model(f"(float[3] x) => (y) {{ a = Exp(x) {draws} s = Sum({total}) [last] y = own.Last(s) }}")
    first, second = read(proto).findings
    assert first.message.startswith("Bernoulli (nodes 'draw0', 'draw1', 'draw2' and 20 more) is not supported")
    assert (first.node, *first.other_nodes) == tuple(f"draw{n}" for n in range(23))
    assert (second.node, second.hint, second.fix) == ("last", "The same cut avoids it.", None)
    assert followed(proto)[1].ready


def test_a_start_that_needs_new_sizes_is_passed_over_for_an_end_that_does_not():
    proto = model(f"{SIGNAL} {{ a = Exp(x) u = STFT(a, step, w) b = Neg(u) c = Abs(b) y = Exp(c) }}", w=normal(4))
    cut, reading = followed(proto)
    assert cut == {"outputs": "a"} and reading.ready


def test_it_is_proposed_if_there_is_no_other_and_says_so():
    proto = model(f"{SIGNAL} {{ u = STFT(x, step, w) y = Neg(u) }}", w=normal(4))
    cut, reading = followed(proto)
    assert cut == {"inputs": "u"} and [found.code for found in reading.findings] == ["unbound-dimension"]
    assert "Its new inputs will need sizes" in read(proto).findings[0].advice


def test_a_node_that_an_unsupported_one_hid_is_avoided_too():
    proto = model(
        """(float[2, 3, 3] x, int64[2] shape) => (y) {
        d = Det(x) a = Exp(d) b = Neg(a) c = Abs(b) y = Reshape(c, shape) }"""
    )
    assert len(read(proto).findings) == 1
    cut, reading = followed(proto)
    assert cut == {"inputs": "d", "outputs": "c"} and reading.ready


def test_noise_becomes_an_input_and_what_has_no_type_is_left():
    proto = model(
        """(float[n] x) => (y) {
        a = Exp(x) r = RandomNormalLike(a) b = Add(a, r) c = Neg(b) u = own.Expand(c) y = Neg(u) }"""
    )
    cut, reading = followed(proto, dim="n=2..9")
    assert cut == {"inputs": "r", "outputs": "c"} and reading.ready


def test_small_branches_that_join_later_do_not_lengthen_the_cut():
    layers = " ".join(f"s{n} = MatMul(style, w) h{n + 1} = Mul(h{n}, s{n})" for n in range(20))
    encoder = " ".join(f"e{n + 1} = Tanh(e{n})" for n in range(40))
    text = f"(float[4] e0, float[4] style) => (h20) {{ {encoder} h0 = own.Align(e40) {layers} }}"
    cut, reading = followed(model(text, w=normal(4, 4)))
    assert cut == {"outputs": "e40"} and reading.ready


def test_a_cut_that_takes_the_states_output_away_clears_the_state():
    proto = model("(float[3] x, float[3] h) => (float[3] next) { a = Add(x, h) next = Bernoulli(a) }")
    cut, reading = followed(proto, state="h=next")
    assert cut == {"outputs": "a", "state": ""} and reading.ready


def test_no_cut_is_proposed_where_nothing_would_be_left():
    (found,) = read(model("(float[3] x) => (y) { y = Bernoulli(x) }")).findings
    assert found.fix is None and "Export the model without it" in found.hint
