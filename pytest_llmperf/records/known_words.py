"""The words in the settings of engines and servers. A name or value made only of these is safe to store."""

import re

_WORDS = frozenset(
    """
    a abs accelerate act activation adapter add after all allow allowed alpha and api assistant attention attn auto
    autosplit awq backend bad balanced base batch beam beams begin bf bfloat bias bit bitblas bits block bnb bool bos
    budget buffers bytes cache cached calls chat check checkpoint choice chunk class clean code compile compiled
    completion completions compress compute confidence config content context continuous count cpu ctx cuda cudnn
    cutoff dataset decay decode decoder decoding default desc detail device dict dim disable disk diversity do double
    draft dry dtype dynamic e eager early echo effort embedding embeddings enable enabled encoder end endpoint eos
    epsilon eta ex exit exl exllama exllamav expand experts ext extra f factor false fast file first flash flex float
    for force forced format fp freq frequency from full fullgraph function fuse fused gb gemm gemv generation gguf gib
    gpt gptq gpu gpus grammar graph graphs greedy group guidance guided head headers heads hidden high hqq hybrid id
    ids ignore implementation in include index inductor inject input int intermediate ipex is json k keep kernel
    kernels key kqv kv kwargs last layer layers lazy len length level linear llama llm lm load local logit logits
    logprobs lookup lora low m machete main map marlin matching max mb medium mem memory messages meta metadata method
    mib min minimal mirostat mismatched mlock mlp mmap mmq mode model module modules mps mul n name new nf ngram no
    none norm num numa object of off offload offloaded on only options output overhead p pad padding paged parallel
    parameters penalty per plan pool pos position positions precision predict prefill prefix presence probs prompt
    properties q quant quantization quantize quantized quanto query range rank reasoning reduce regex remote
    renormalize repeat repetition required response return role rope s safetensors sample sampling scale scaling
    schedule schema scores sdpa seed seq sequence sequences sequential service shape side size sizes skip sliding
    spaces special speculative split start state states static stop stopping storage stream strict string strings
    structured suppress swa sym system tau temp temperature template tensor text tfs theta think thinking threads
    threshold tie tier time token tokenizer tokens tool tools top torch torchao tp triton true truncate trust type
    typical ubatch uint up usage use user v value variant verbose verbosity version vocab weight weights window with
    word words xformers xpu xtc yarn z
    """.split()  # noqa: SIM905 - as a list, each would take a line
)
_SHAPE = re.compile(r"[A-Za-z0-9_.:-]{0,60}")
# Enough for 131072 or layers.31, and too few for an account or a telephone.
_MOST_DIGITS, _MOST_ALONE = 6, 3


def is_known(text: str) -> bool:
    if not _SHAPE.fullmatch(text):
        return False
    letters, digits = re.findall("[a-z]+", text.lower()), sum(map(str.isdigit, text))
    is_made_of_ours = _WORDS.issuperset(letters) or _WORDS.issuperset(words_of(text))
    return is_made_of_ours and digits <= (_MOST_DIGITS if letters else _MOST_ALONE)


def words_of(name: str) -> list[str]:
    """Of snake_case, Header-Case or camelCase."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
