"""A stand-in for `vllm serve`, on loopback. It runs a model with plain transformers, and really reloads its weights.

As vLLM does, it keeps what it has computed for a prompt until its prefix cache is reset, and falls back on defaults
that no training run wants.
"""

import argparse
import base64
import copy
import io
import json
import os
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peft
import torch
import transformers
from PIL import Image

from steadyrl.inference.vllm.engine import PROBE_SEED

DEFAULTS = {"n": 1, "max_tokens": 16, "temperature": 0.1, "top_k": 1, "top_p": 0.5, "min_p": 0.5, "ignore_eos": False}
_LOADING = threading.Lock()  # from_pretrained patches transformers for a while, and two at once would leave it patched


class Rejected(Exception):
    pass


def is_probe(body):
    return (body or {}).get("sampling_params", {}).get("seed", 0) >> 20 == PROBE_SEED.value >> 20


class StandIn:
    def __init__(
        self, folder, dtype=torch.float32, lora=True, dev_mode=True, key=None, processor=None, port=0, **config
    ):
        self.folder, self.dtype, self.key, self.dev_mode = str(folder), dtype, key, dev_mode
        self.version_number, self.max_num_seqs = config.pop("version", "0.32.0"), config.pop("max_num_seqs", 256)
        context = transformers.AutoConfig.from_pretrained(folder).get_text_config().max_position_embeddings
        self.config = {"logprobs_mode": "processed_logprobs", "max_logprobs": 20, "max_model_len": context}
        self.config |= {"model": self.folder, "dtype": str(dtype)}
        self.config |= {"return_sampling_mask": False, "quantization": None} | config
        self.lora_config = {"max_lora_rank": 16, "enable_tower_connector_lora": False} if lora else None
        self.sees = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
        self.processor_arguments = processor or {}
        self.traffic = []  # (method, route, body, reply)
        self.meddle = lambda route, body: None  # may return a status and a reply, in place of the real ones
        self._lock = threading.Lock()
        self.restart()
        handler = type("Handler", (_Handler,), {"stand_in": self})
        self._server = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 256})(("127.0.0.1", port), handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def restart(self):
        self.model, self.version, self.adapters, self.cache = self._load(self.folder), "default", {}, {}
        self.is_paused = self.is_asleep = False

    def bodies(self, route="/inference/v1/generate"):
        return [body for _, asked, body, _ in self.traffic if asked == route and not is_probe(body)]

    def _load(self, folder):
        kind = transformers.AutoModelForImageTextToText if self.sees else transformers.AutoModelForCausalLM
        with _LOADING:
            return copy.deepcopy(kind.from_pretrained(folder, dtype=self.dtype).eval())  # off the mapped file

    def answer(self, method, route, body, authorization):
        if self.key and route.startswith(("/v1", "/inference")) and authorization != f"Bearer {self.key}":
            return 401, {"error": f"Unauthorized: {authorization}"}
        if meddled := self.meddle(route, body):
            return meddled
        try:
            with self._lock, torch.no_grad():
                reply = self._route(method, route, body)
        except Rejected as error:
            return error.args[0], {"error": {"message": error.args[1]}}
        except OSError as error:
            return 500, {"error": {"message": str(error)}}
        self.traffic.append((method, route, body, reply))
        return 200, reply

    def _route(self, method, route, body):
        match method, route if self.dev_mode or route.startswith(("/v1", "/inference", "/detokenize")) else None:
            case "GET", "/v1/models":
                context = self.config["max_model_len"]
                return {"data": [{"id": name, "max_model_len": context} for name in ("served", *self.adapters)]}
            case "POST", "/detokenize":
                return {"prompt": transformers.AutoTokenizer.from_pretrained(self.folder).decode(body["tokens"])}
            case "GET", "/server_info":
                config = {"model_config": self.config, "lora_config": self.lora_config}
                config["scheduler_config"] = {"max_num_seqs": self.max_num_seqs}
                return {"vllm_config": config, "vllm_env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": bool(self.lora_config)}}
            case "GET", "/version" | "/health":
                return {"version": self.version_number}
            case "POST", "/sleep" | "/wake_up":
                self.is_asleep = route == "/sleep"
                return {"status": "sleeping" if self.is_asleep else "awake"}
            case "POST", _ if self.is_asleep:
                raise Rejected(400, "A real server has given up its memory, and would crash or never answer.")
            case "GET", "/weight_info":
                return {"weight_version": self.version}
            case "POST", "/pause" | "/resume":
                self.is_paused = route == "/pause"
                return {"status": "paused" if self.is_paused else "resumed"}
            case "POST", "/collective_rpc" | "/v1/load_lora_adapter" if not self.is_paused:
                raise Rejected(400, "A real server would mix two versions in the requests under way.")
            case "POST", "/inference/v1/generate" if self.is_paused:
                raise Rejected(400, "A real server would never answer.")
            case "POST", "/update_weight_version":
                self.version = body["new_version"]
                return {"success": True}
            case "POST", "/reset_prefix_cache":
                self.cache = {}
                return {"success": True}
            case "POST", "/collective_rpc" if body["method"] == "reload_weights":
                self.model = self._load(body["kwargs"]["weights_path"])
                return {"results": [None]}
            case "POST", "/v1/load_lora_adapter":
                adapted = peft.PeftModel.from_pretrained(copy.deepcopy(self.model), body["lora_path"])
                self.adapters[body["lora_name"]] = adapted.eval()
                return None
            case "POST", "/v1/unload_lora_adapter" if body["lora_name"] in self.adapters:
                del self.adapters[body["lora_name"]]
                return None
            case "POST", "/inference/v1/generate":
                return self._generate(body)
        raise Rejected(404, "Not Found")

    def _generate(self, body):
        settings = DEFAULTS | body["sampling_params"]
        if (model := {"served": self.model, **self.adapters}.get(body["model"])) is None:
            raise Rejected(404, "The model does not exist.")
        if (settings["temperature"] == 0 and settings["n"] > 1) or settings.get("logprobs", 0) > self.config[
            "max_logprobs"
        ]:
            raise Rejected(400, "n or logprobs is too large")
        if settings["n"] > self.max_num_seqs or (settings.get("stop") and not settings["detokenize"]):
            raise Rejected(400, "n is above max_num_seqs, or stop strings come without detokenize")
        ids, pixels = self._expanded(body["token_ids"], body.get("content_parts") or ())
        if "prompt_logprobs" in settings:
            return {"prompt_token_ids": ids, "prompt_logprobs": self._scored(model, ids, pixels, settings)}
        model = self.cache.setdefault((body["model"], tuple(ids)), model)
        choices = [self._choice(model, ids, pixels, settings, index) for index in range(settings["n"])]
        return {"choices": choices[::-1], "prompt_token_ids": ids if body.get("return_token_ids") else None}

    def _scored(self, model, ids, pixels, settings):
        """Raw log-probs, by token id. The first token has none, nor have those up to prompt_logprob_start."""
        if "prompt_logprob_start" in settings and self.version_number < "0.35":
            raise Rejected(400, "prompt_logprob_start requires prompt_logprob_token_ids.")
        start, table = settings.get("prompt_logprob_start", 0), self._logits(model, ids, pixels).log_softmax(-1)
        scored = [{id_: {"logprob": float(row[id_])}} for id_, row in zip(ids[1:], table, strict=False)]
        return [None] * (start + 1) + scored[start:]

    def _expanded(self, ids, parts):
        if not parts:
            return ids, {}
        images = [Image.open(io.BytesIO(base64.b64decode(part["url"].partition(",")[2]))) for part in parts]
        image_id = self.model.config.image_token_id
        if self.model.config.model_type.startswith("qwen"):
            processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(self.folder)
            pixels = processor(images, return_tensors="pt", **self.processor_arguments)
            spans = iter([[image_id] * (int(grid.prod()) // 4) for grid in pixels["image_grid_thw"]])
        else:
            processor = transformers.AutoProcessor.from_pretrained(self.folder)
            spans = iter([processor(text="<image>", images=[image])["input_ids"][0] for image in images])
            pixels = processor.image_processor([images], return_tensors="pt")
        return [one for id_ in ids for one in (next(spans) if id_ == image_id else [id_])], dict(pixels)

    def _choice(self, model, prompt, pixels, settings, index):
        generator, ids, entries = torch.Generator().manual_seed(settings["seed"] + index), [], []
        stops = {*settings["stop_token_ids"], *([] if settings["ignore_eos"] else [1])}
        room = min(settings["max_tokens"], self.config["max_model_len"] - len(prompt))
        tokenizer = settings.get("stop") and transformers.AutoTokenizer.from_pretrained(self.folder)

        def has_stopped():
            return not stops.isdisjoint(ids) or any(stop in tokenizer.decode(ids) for stop in settings.get("stop", ()))

        while len(ids) < room and not has_stopped():
            logprobs = _processed(self._logits(model, prompt + ids, pixels)[-1], settings).log_softmax(-1)
            drawn = torch.multinomial(logprobs.exp(), 1, generator=generator)
            ids.append(int(drawn if settings["temperature"] else logprobs.argmax()))
            top = [_entry(logprobs, int(token)) for token in logprobs.topk(settings["logprobs"]).indices]
            entries.append(_entry(logprobs, ids[-1]) | {"top_logprobs": top})
        return {
            "index": index,
            "token_ids": ids,
            "logprobs": {"content": entries},
            "finish_reason": "stop" if has_stopped() else "length",
            "weight_versions": [{"version": self.version, "start": 0, "end": len(ids)}],
        }

    def _logits(self, model, ids, pixels):
        ids = torch.tensor([ids])
        if "image_grid_thw" in pixels:
            pixels = pixels | {"mm_token_type_ids": (ids == self.model.config.image_token_id).int()}
        for part in model.modules():
            if hasattr(part, "rope_deltas"):
                part.rope_deltas = None
        return model(input_ids=ids, use_cache=False, **pixels).logits[0].float()


def _entry(logprobs, token):
    return {"token_id": token, "logprob": float(logprobs[token].nan_to_num(-9999).clamp(min=-9999))}


def _processed(logits, settings):
    for token, bias in (settings.get("logit_bias") or {}).items():
        logits[int(token)] += bias
    if not settings["temperature"]:
        return logits
    logits = transformers.MinPLogitsWarper(settings["min_p"])(None, logits[None] / settings["temperature"])
    logits = transformers.TopKLogitsWarper(settings["top_k"] or logits.shape[1])(None, logits)
    return (transformers.TopPLogitsWarper(settings["top_p"])(None, logits) if settings["top_p"] < 1 else logits)[0]


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route, body = self.path.partition("?")[0], json.loads(content or "null")
        status, reply = self.stand_in.answer(self.command, route, body, self.headers.get("Authorization"))
        with suppress(ConnectionError):
            if status:  # 0 drops the connection
                self.send_response(status)
                self.end_headers()
                self.wfile.write(b"Success" if reply is None else json.dumps(reply).encode())

    do_GET = do_POST = _serve

    def log_message(self, *_):
        pass


def main():
    """As `vllm serve`. It dies once at the request that the file `die-at` numbers."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("serve", "model", "--port", "--dtype", "--logprobs-mode"):
        parser.add_argument(name)
    parser.add_argument("--enable-lora", action="store_true")
    given, others = parser.parse_known_args()
    if "--no-such-flag" in others:
        parser.error("unrecognized arguments: --no-such-flag")
    print(f"pid {os.getpid()}", flush=True)
    options = {"port": int(given.port), "logprobs_mode": given.logprobs_mode, "lora": given.enable_lora}
    server = StandIn(given.model, getattr(torch, given.dtype), dev_mode="VLLM_SERVER_DEV_MODE" in os.environ, **options)

    def meddle(route, body):
        print(route, flush=True)
        plan = Path("die-at")
        if plan.exists() and plan.read_text() == f"{route} {len(server.bodies(route)) + 1}":
            plan.unlink()
            print("RuntimeError: the engine has met a fault", file=sys.stderr, flush=True)
            os._exit(1)

    server.meddle = meddle
    threading.Event().wait()
