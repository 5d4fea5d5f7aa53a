"""What a JAX program would cost on an H100, found without a GPU.

XLA's CUDA plugin compiles for a described device. This reads the optimised program and lists, for
each loop, its kernels and the bytes that they read and write. It is a model: it leaves out caches,
arithmetic and uncoalesced access. It needs the `h100` extra.
"""

import collections
import contextlib
import itertools
import math
import re
from typing import NamedTuple
from unittest import mock

import jax
from jax import lax
from jax.experimental import topologies

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 7 }
runtime_version { major: 12 minor: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84929347584  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
BYTES_PER_SECOND = 3e12
WINDOWS = ("slice", "dynamic-slice", "gather")
UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}


class Instruction(NamedTuple):
    op: str
    size: int
    operands: list[str]
    attributes: str

    def callee(self, role):
        return re.search(role + r"=%([\w.\-]+)", self.attributes)[1]


class Loop(NamedTuple):
    kernels: int
    traffic: int  # bytes in one trip, inner loops aside
    trips: int | None  # None: the host waits for the device before every trip
    inner: list["Loop"]
    label: int | None = None  # from `counting_trips`

    def walk(self, depth=0):
        yield depth, self
        for loop in self.inner:
            yield from loop.walk(depth + 1)

    def inner_waits(self):
        """The data-dependent loops and branches inside the program's main loops."""
        return sum(depth > 1 and loop.trips is None for depth, loop in self.walk())

    def executed(self, times, counted):
        """Each loop and its trips, when this one makes `times` and the others those `counted`."""
        copies = collections.Counter(loop.label for _, loop in self.walk())

        def visit(loop, times):
            yield loop, times
            for inner in loop.inner:
                if inner.trips is None and inner.label is None:
                    raise ValueError("the trips of a loop were not counted")
                shared = counted[inner.label] / copies[inner.label]
                yield from visit(inner, shared if inner.trips is None else inner.trips * times)

        return list(visit(self, times))


def compile_for_h100(function, *arguments):
    """The optimised HLO of `function` on arguments of these shapes."""
    topology = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    place = jax.NamedSharding(jax.sharding.Mesh(topology.devices[:1], "gpu"), jax.P())
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=place), arguments
    )
    return jax.jit(function).lower(*shapes).compile().as_text()


def byte_size(shapes):
    return sum(
        int(bits or 8) // 8 * math.prod(int(n) for n in sizes.split(",") if n)
        for bits, sizes in re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shapes)
    )


def computations(hlo):
    line = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)", re.M)
    return {
        name: {
            result: Instruction(op, byte_size(shape), re.findall(r"%([\w.\-]+)", operands), rest)
            for result, shape, op, operands, rest in line.findall(body)
        }
        for name, body in re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", hlo, re.S | re.M)
    }


def fusion_traffic(body, written):
    """An operand is read once, or only where it is sliced. An update writes only its window."""

    def uses(name):
        for result, user in body.items():
            if name in user.operands:
                yield from uses(result) if user.op in ("bitcast", "reshape") else [(user, name)]

    read = 0
    for name, parameter in body.items():
        if parameter.op != "parameter":
            continue
        touched = 0
        for user, alias in uses(name):
            if user.op in WINDOWS and user.operands[0] == alias:
                touched += user.size
            elif user.op in UPDATE_OPERAND and user.operands[0] == alias:
                written += body[user.operands[UPDATE_OPERAND[user.op]]].size - user.size
            else:
                touched += parameter.size
        read += min(touched, parameter.size)
    return read + max(written, 0)


def loops(hlo):
    """The program as a tree of loops."""
    named = computations(hlo)

    def measure(name, trips, label=None):
        kernels, traffic, inner, body = 0, 0, [], named[name]
        for step in body.values():
            if step.op == "while":
                known = re.search(r'known_trip_count":\{"n":"(\d+)', step.attributes)
                own = re.search(r'loop_(\d+)\)*/(?:vmap\(\)/)?while"', step.attributes)
                inner.append(
                    measure(step.callee("body"), known and int(known[1]), own and int(own[1]))
                )
            elif step.op == "conditional":
                branches = re.findall(r"%([\w.\-]+)", step.attributes.split("metadata=")[0])
                inner += [measure(branch, None) for branch in branches]
            elif step.op == "fusion":
                kernels += 1
                traffic += fusion_traffic(named[step.callee("calls")], step.size)
            elif step.op in ("custom-call", "copy", "sort"):
                kernels += 1
                traffic += step.size + sum(body[operand].size for operand in step.operands)
        return Loop(kernels, traffic, trips, inner, label)

    return measure(re.search(r"^ENTRY %(\S+)", hlo, re.M)[1], 1)


@contextlib.contextmanager
def counting_trips(counted=None):
    """Label the loops that are traced in order, and add up their trips in `counted` as they run.

    A program traced twice gets the same labels, so a run on a CPU gives the trips of a GPU's loops.
    """
    labels = itertools.count()

    def labelling(loop, position):
        def labelled(*arguments, **options):
            label, arguments = next(labels), list(arguments)
            body = arguments[position]

            def counting(*state):
                jax.debug.callback(lambda: counted.update([label]))
                return body(*state)

            fixed = position == 2 and not isinstance(arguments[1], jax.core.Tracer)
            arguments[position] = body if counted is None or fixed else counting
            with jax.named_scope(f"loop_{label}"):
                return loop(*arguments, **options)

        return labelled

    jax.clear_caches()
    with (
        mock.patch.object(lax, "while_loop", labelling(lax.while_loop, 1)),
        mock.patch.object(lax, "fori_loop", labelling(lax.fori_loop, 2)),
    ):
        yield
    jax.clear_caches()
