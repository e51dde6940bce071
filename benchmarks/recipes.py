"""Recipes, images and text: accuracy, bytes, speed and memory.

    python benchmarks/recipes.py DATA WORK [CASE ...]

DATA holds fashion/make.py and medical_abstracts/. WORK is a folder for the images and the runs.
The case `flower` needs flwr, and runs its server and four clients on loopback.
"""

import argparse
import csv
import itertools
import json
import os
import resource
import socket
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import numpy as np
import polars as pl

RECIPE = Path(__file__).parents[1] / "cosilo/examples/recipe/smallcnn"
SILOS = ["north", "south", "east", "west"]
CLOTHES = [
    "top",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "boot",
]
FASHION = f'[features]\nimage = "image"\n[model]\ntarget = "label"\nclasses = {CLOTHES}\n'
CNN = f'{FASHION}kind = "recipe"\npackage = "smallcnn:SmallCnn"\n'
sys.path.insert(0, str(RECIPE))


def silo_files(folder, tables, images):
    folder.mkdir(parents=True, exist_ok=True)
    for silo in SILOS:
        paths = f'path = "{tables / silo}.csv"\ntest_path = "{tables / silo}.test.csv"\n'
        more = f'files = "{tables / silo}"\n[policy]\npackages = ["smallcnn"]\n' * images
        (folder / f"{silo}.toml").write_text(f'name = "{silo}"\n[tables.t]\n{paths}{more}')
    return folder


def fashion(rows=12_000):
    folder = WORK / f"fashion-{rows}"
    if not (folder / "west.test.csv").exists():
        make = [sys.executable, DATA / "fashion/make.py", folder, "--rows", str(rows)]
        subprocess.run(make, check=True)
    return silo_files(folder / "silos", folder, images=True)


def clocks():
    """Seconds on the wall, and on the processor for this process and those that it has ended."""
    return np.array([time.perf_counter(), sum(os.times()[:4])])


def report(name, accuracy, began):
    wall, processor = clocks() - began
    times = f"{wall:.0f} s, and {processor:.0f} s of processor time"
    print(f"{name}: {accuracy:.4f} in {times}", flush=True)


def run(name, text, silos):
    """Through the command line."""
    (study := WORK / f"{name}.toml").write_text(f'name = "{name}"\ntable = "t"\n{text}')
    path = os.pathsep.join([str(RECIPE), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = os.environ | {"COSILO_HOME": str(WORK / "home"), "PYTHONPATH": path}
    began = clocks()
    command = [sys.executable, "-m", "cosilo", "run", study, "--silos", silos, "--json"]
    result = json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)
    report(name, accuracy := result["metrics"]["test_accuracy"], began)
    return accuracy


def recipe():
    run("recipe", CNN, fashion())


def image():
    run("image", f'{FASHION}kind = "image"', fashion())


def private():
    more = "[privacy]\nepsilon = 3\ndelta = 1e-5\n[training]\nrounds = 8\ndeadline = 3600"
    run("private", CNN + more, fashion(60_000))


def abstracts():
    tables = DATA / "medical_abstracts"
    classes = sorted({row["condition"] for row in csv.DictReader((tables / "north.csv").open())})
    model = f'[model]\nkind = "text"\ntarget = "condition"\nclasses = {classes}\n'
    return f'[features]\ntext = "text"\n{model}', silo_files(WORK / "abstracts", tables, False)


def text():
    study, silos = abstracts()
    run("text", f"{study}[training]\ndeadline = 3600", silos)


def dealt(silos, ways):
    """Silo files in which each of the four sites has dealt its rows out to so many silos."""
    (folder := silos.with_name(f"{silos.name}-{ways}")).mkdir(exist_ok=True)
    for silo, part in itertools.product(SILOS, range(ways)):
        text = (silos / f"{silo}.toml").read_text().replace(f'"{silo}"', f'"{silo}{part}"')
        table = tomllib.loads(text)["tables"]["t"]
        for key in ("path", "test_path"):
            own = folder / f"{silo}{part}.{key}.csv"
            pl.read_csv(table[key])[part::ways].write_csv(own)
            text = text.replace(table[key], str(own))
        (folder / f"{silo}{part}.toml").write_text(text)
    return folder


def with_bits(name, study, silos):
    """Mean accuracy over three seeds, at 32 and at 8 bits, on 20 silos and on 4."""
    for ways in (5, 1):
        scores = {32: [], 8: []}
        for seed, bits in itertools.product(range(3), scores):
            training = f"\n[training]\ndeadline = 3600\nseed = {seed}\nbits = {bits}"
            label = f"{name}-{4 * ways}-silos-{bits}-bits-{seed}"
            scores[bits].append(run(label, study + training, dealt(silos, ways)))
        full, few = map(np.mean, scores.values())
        print(f"{name}, {4 * ways} silos: {full:.4f} at 32 bits, {few:.4f} at 8", flush=True)


def image_bits():
    with_bits("fashion", CNN, fashion())


def text_bits():
    study, silos = abstracts()
    with_bits("abstracts", f"{study}tokens = 64", silos)


def at_a_silo(study, file):
    """The method, a silo's rows, and the sum of its rounds."""
    from cosilo.learning.method.interface import method_for
    from cosilo.learning.method.study import Study
    from cosilo.silos.config import SiloConfig
    from cosilo.silos.tables.rows import load_rows

    study = Study.model_validate({"name": "s", "table": "t"} | tomllib.loads(study))
    method = method_for(study.parts()["s"])
    rows = load_rows(SiloConfig.load(file), study, {"s": method}, bytes(32))["s"]
    return method, rows, next(sum for sum in method.listed if sum.per_round)


def traffic():
    """What one round of `text` sends to a silo and back, over the size of what it trains."""
    from dataclasses import replace

    from cosilo.core.arrays import pack
    from cosilo.privacy import fixed_point
    from cosilo.privacy.ring import size_in_bytes

    study, silos = abstracts()
    method, rows, rounds = at_a_silo(study, silos / "east.toml")
    state = method.initial({}) | {"base_rates": method.base_rates({})}
    given = rounds.contribute(state, replace(rows, train=rows.train[:4], test=rows.test[:4]))
    up = size_in_bytes(fixed_point.checked_layout(given | fixed_point.magnitudes(given), 4))
    size = state["weights"].nbytes
    print(
        f"traffic: {size:,} bytes trained; {len(pack(state)) / size:.3f}x down, {up / size:.3f}x up"
    )


def tensors(table):
    import torch
    from PIL import Image

    rows = list(csv.DictReader(table.open()))
    folder = table.with_name(table.name.partition(".")[0])
    images = np.array([np.asarray(Image.open(folder / row["image"])) for row in rows])
    labels = torch.tensor([CLOTHES.index(row["label"]) for row in rows])
    return torch.utils.data.TensorDataset(torch.tensor(images)[:, None] / 255, labels)


def plain_recipe():
    """The example's network and settings, without the time that importing cosilo takes."""
    source, names = (RECIPE / "smallcnn.py").read_text(), {"Recipe": object}
    exec(source.replace("from cosilo.plugin import Recipe", ""), names)
    return names["SmallCnn"]()


def plain_pass(recipe, network, dataset, number):
    """The recipe's round, as one would write it without cosilo, on images in memory."""
    import torch

    loader = torch.utils.data.DataLoader(dataset, recipe.batch_size, shuffle=True)
    optimiser = torch.optim.AdamW(network.parameters(), fused=True)
    shift = (torch.bincount(dataset.tensors[1], minlength=10) + 1).log()
    network.train()
    for step, (images, labels) in enumerate(loader):
        factor = (1 + np.cos(np.pi * (number + step / len(loader)) / recipe.rounds)) / 2
        optimiser.param_groups[0]["lr"] = recipe.learning_rate * float(factor)
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(images) + shift, labels).backward()
        optimiser.step()


def local():
    """Processor seconds of one silo's pass, the best of five."""
    silos = fashion()
    method, rows, _ = at_a_silo(CNN, silos / "north.toml")
    state = method.initial({}) | {"base_rates": method.base_rates({})}
    network, dataset = method.network(state).module, tensors(silos.parent / "north.csv")
    plain = plain_recipe(), network, dataset, 0
    passes = [lambda: method.rounds.train(state, rows), lambda: plain_pass(*plain)]
    times = np.zeros((5, 2))
    for i, j in np.ndindex(times.shape):
        began = time.process_time()
        passes[j]()
        times[i, j] = time.process_time() - began
    ours, plain = times.min(axis=0)
    print(f"local: {ours:.2f} s against {plain:.2f} s in a plain loop, {ours / plain:.2f}x")


def flower_client(address, table):
    import torch
    from flwr.client import NumPyClient, start_client

    network = (recipe := plain_recipe()).network(0, 10)
    train, test = tensors(Path(f"{table}.csv")), tensors(Path(f"{table}.test.csv"))

    def load(arrays):
        names = network.state_dict()
        network.load_state_dict(dict(zip(names, map(torch.tensor, arrays), strict=True)))

    class Client(NumPyClient):
        def get_parameters(self, config):
            return [tensor.numpy() for tensor in network.state_dict().values()]

        def fit(self, arrays, config):
            load(arrays)
            plain_pass(recipe, network, train, config["round"])
            return self.get_parameters({}), len(train), {}

        def evaluate(self, arrays, config):
            load(arrays)
            network.eval()
            with torch.no_grad():
                batches = torch.utils.data.DataLoader(test, recipe.batch_size)
                right = sum(int((network(x).argmax(1) == y).sum()) for x, y in batches)
            return 1 - right / len(test), len(test), {}

    start_client(server_address=address, client=Client().to_client(), insecure=True)


def flower():
    """Without TLS, masks or tracking."""
    tables, began = fashion().parent, clocks()
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
    from flwr.server import ServerConfig, start_server, strategy

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    code = "import sys, recipes; recipes.flower_client(*sys.argv[1:])"
    env, here = os.environ | {"OMP_NUM_THREADS": "1"}, Path(__file__).parent
    commands = [[sys.executable, "-c", code, address, tables / silo] for silo in SILOS]
    clients = [subprocess.Popen(command, env=env, cwd=here) for command in commands]
    every = dict.fromkeys(["min_fit_clients", "min_evaluate_clients", "min_available_clients"], 4)
    averaging = strategy.FedAvg(**every, on_fit_config_fn=lambda number: {"round": number - 1})
    history = start_server(
        server_address=address, config=ServerConfig(plain_recipe().rounds), strategy=averaging
    )
    for client in clients:
        client.wait()
    report("flower", 1 - history.losses_distributed[-1][1], began)


def one_pass(file):
    method, rows, rounds = at_a_silo(f"{CNN}settings = {{ channels = [4, 4], hidden = 8 }}", file)
    rounds.contribute(method.initial({}), rows)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"memory: {peak} MiB at the peak for {rows.train.height:,} images")


def memory():
    """A process that checks one silo's files and trains a round on them."""
    files = sorted(fashion().parent.glob("*/*.png"))
    (folder := WORK / "many").mkdir(exist_ok=True)
    for i in range(100_000):
        if not (folder / f"{i}.png").exists():
            (folder / f"{i}.png").hardlink_to(files[i % len(files)])
    for count in (25_000, 100_000):
        lines = (f"{i}.png,{CLOTHES[i % 10]}\n" for i in range(count))
        (folder / "t.csv").write_text("image,label\n" + "".join(lines))
        (folder / "s.toml").write_text('name = "s"\n[tables.t]\npath = "t.csv"\nfiles = "."')
        code = (
            f"import pathlib, recipes; recipes.one_pass(pathlib.Path({str(folder / 's.toml')!r}))"
        )
        subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)


if __name__ == "__main__":
    every = recipe, flower, local, traffic, memory, text, image, private, image_bits, text_bits
    cases = {case.__name__: case for case in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="*", help=f"default: {' '.join(cases)}")
    given = parser.parse_args()
    DATA, WORK = given.data.resolve(), given.work.resolve()
    WORK.mkdir(parents=True, exist_ok=True)
    for case in given.cases or cases:
        cases[case]()
