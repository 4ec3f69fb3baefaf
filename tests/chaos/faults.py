"""Injects faults in an order that the seed determines. Each fault is transient, and no state is repaired after it."""

import random
import time

MAX_ROUND_COUNT = 20


def _kill_and_restart_process(process, duration_seconds):
    process.kill()
    time.sleep(duration_seconds)
    process.start()


def _suspend_process(process, duration_seconds):
    process.suspend()
    time.sleep(duration_seconds)
    process.resume()


def _add_latency(proxy, duration_seconds):
    proxy.latency_seconds = 0.05
    time.sleep(duration_seconds)
    proxy.latency_seconds = 0


def _suppress_smtp_responses(smtp, duration_seconds):
    smtp.hangs_after_data = True
    time.sleep(duration_seconds)
    smtp.hangs_after_data = False


def inject_faults(environment, seed, is_load_submitted):
    """Inject every fault at least once, and more until `is_load_submitted()`. Return their names, in order."""
    rng, stack, injected_faults = random.Random(seed), environment.stack, []
    # Reordering this table changes the fault sequence of every seed.
    faults = {
        "abort connections": lambda seconds: [proxy.abort_connections() for proxy in environment.proxies],
        "add latency": lambda seconds: _add_latency(rng.choice(environment.proxies), seconds),
        "suspend gateway": lambda seconds: _suspend_process(rng.choice(stack.gateways), seconds),
        "suspend worker": lambda seconds: _suspend_process(rng.choice(stack.workers), seconds * 6),
        "kill gateway": lambda seconds: _kill_and_restart_process(rng.choice(stack.gateways), seconds),
        "kill worker": lambda seconds: _kill_and_restart_process(rng.choice(stack.workers), seconds),
        "kill Temporal": lambda seconds: _kill_and_restart_process(stack.temporal, seconds),
        "suppress SMTP responses": lambda seconds: _suppress_smtp_responses(environment.smtp, seconds / 4),
        "kill Redis": lambda seconds: _kill_and_restart_process(stack.redis, seconds),
        "flush Redis": lambda seconds: stack.redis.erase_data(),
    }
    environment.is_receiver_unreliable = True
    for _ in range(MAX_ROUND_COUNT):
        for name in rng.sample(list(faults), len(faults)):
            if len(injected_faults) >= len(faults) and is_load_submitted():
                break
            time.sleep(rng.uniform(0.3, 1.5))
            faults[name](rng.uniform(0.3, 2))
            injected_faults.append(name)
    environment.is_receiver_unreliable = False
    return injected_faults
