"""What can be read from a compiled kernel, with no GPU."""

import re
import subprocess
import tempfile
from functools import partial

import triton

# A matrix instruction's name, its depth along k, and the type of its operands.
NVIDIA = r"\b(wgmma|mma)\.\S*?m\d+n\d+(k\d+)\S*?\.(f16|bf16|tf32|e4m3|s8)\.\3\b"
OTHERS = r"\b(v_mfma\w+|tcgen05\.mma\S*?kind::\w+)"


def describe(binary):
    assembly, source = binary.asm.get("ptx") or binary.asm["amdgcn"], binary.src
    constants = {source.fn.arg_names[index]: value for (index,), value in source.constants.items()}
    found = {*map(" ".join, re.findall(NVIDIA, assembly)), *re.findall(OTHERS, assembly)}
    instructions, is_hopper = sorted(found), binary.metadata.target.arch == 90
    dtype = re.search(r"b?fp?\d+\w*|i8", source.signature.get("x", source.signature.get("out", "")))
    family = summation = None
    is_hot = False
    if binary.name == "_matmul":
        family = f"matmul {constants['KIND']} {constants['GROUP']} {dtype[0]}"
        # Hopper's step is known not to matter, unless each step's product is finished on its own.
        is_chain = (
            is_hopper
            and dtype[0] != "fp32"
            and (constants["KIND"] != "fp8" or not constants["GROUP"])
        )
        summation, is_hot = [instructions, is_chain or constants["STEP"]], dtype[0] != "fp32"
    elif binary.name == "_attend":
        is_hot = constants["PADDED_DIM"] <= 256 and not constants["IS_EXACT"]
        if constants["IS_EXACT"]:
            family = f"attention {constants['DIM']} {source.signature['out']}"
            # Hopper's two instructions are known to sum alike. A sum of floats along a row would
            # follow the tile's layout.
            alike = {each.removeprefix("wg") if is_hopper else each for each in instructions}
            reductions = re.findall(
                r'"tt\.reduce"(.*?)tt\.reduce\.return', binary.asm["ttir"], re.S
            )
            is_ordered = reductions and not any("arith.addf" in each for each in reductions)
            summation = is_ordered and [sorted(alike), constants["BLOCK"]]
    elif binary.name in ("_expand", "_attend_expanded", "_score_rows", "_project_streams"):
        is_hot = True
    elif binary.name == "_attend_to_rows":
        is_hot = not constants["IS_EXACT"]
    widens = binary.name == "_matmul" and constants["PER_WORD"] > 1
    return {
        "name": binary.name,
        "kind": constants.get("KIND"),
        "shared_bytes": binary.metadata.shared,
        "matrix_instructions": instructions,
        "exact_family": family,
        "summation": summation,
        "is_hot": is_hot,
        "spills_in_loop": spills_in_loop(binary) if is_hot and is_hopper else None,
        "leaves_products_running": widens and is_hopper and leaves_products_running(binary),
    }


def spills_in_loop(binary):
    """Loads and stores of spilled registers, in the shortest loop with a matrix instruction."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        tools, read = triton.knobs.nvidia, partial(subprocess.check_output, text=True)
        if " STACK:0 " in read([tools.cuobjdump.path, "-res-usage", file.name]):
            return 0  # there is nowhere to spill to, and disassembling is slow
        code = read([tools.nvdisasm.path, "-c", file.name])
    jumps = re.finditer(r"BRA.*\((\.L_\w+)\)", code)
    loops = (code[code.index(f"{jump[1]}:") : jump.start()] for jump in jumps)
    loop = min((each for each in loops if "MMA" in each), key=len, default="")
    return len(re.findall(r"\b(LDL|STL)\b", loop))


def leaves_products_running(binary):
    """Whether the loop may begin a step while a product from the last is unfinished."""
    after_the_last = binary.asm["ttgir"].rpartition("ttng.warp_group_dot ")[2]
    return "pendings = 0" not in after_the_last.partition("scf.yield")[0]
