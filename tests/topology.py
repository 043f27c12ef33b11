"""The sysfs of a machine with several NUMA nodes."""


def write_topology(root, nodes, cores_each):
    """As Linux numbers them on x86: every core's first hyperthread, and then every second one."""
    total = nodes * cores_each
    texts = {f"node/node{nodes}/cpulist": ""}  # one that has only memory
    for node in range(nodes):
        first, last = node * cores_each, (node + 1) * cores_each - 1
        texts[f"node/node{node}/cpulist"] = f"{first}-{last},{total + first}-{total + last}"
    for cpu in range(2 * total):
        core = cpu % total
        texts[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{core},{total + core}"
    for name, text in texts.items():
        path = root / "sys/devices/system" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    return root
