"""Builds the connections and services of a worker, a gateway or a CLI command. No service receives the container."""

from typing import Self

from temporalio.client import Client

from ..core.config.models import Config
from ..stores.redis.connection import RedisConnection
from ..stores.redis.ledger import Ledger
from ..stores.redis.permit_relay import PermitRelay
from ..stores.redis.sliding_windows import SlidingWindows
from ..stores.temporal.client import connect_to_temporal, create_payload_cipher
from ..stores.temporal.control_log import ControlLog
from .admin import AdminService
from .audit import AuditLog
from .callbacks import CallbackService
from .channel_health import HealthTracker
from .config_reload import ConfigReloader
from .decisions import DecisionService
from .event_publisher import EventPublisher
from .live_config import LiveConfig
from .planning import PlanningService
from .quotas import AgentQuotas
from .request_services import RequestServices
from .task_supervisor import TaskSupervisor


class Container:
    """The services for `config`, over the Temporal `client`. Raises `ConfigError` if a channel cannot be built."""

    def __init__(self, config: Config, client: Client) -> None:
        task_queue = config.temporal.task_queue
        self.client = client
        self.cipher = cipher = create_payload_cipher(config)
        self.redis = redis = RedisConnection(config.redis, cipher)
        self.ledger = Ledger(redis)
        self.relay = PermitRelay(redis)
        self.sliding_windows = SlidingWindows(redis)
        self.control_log = ControlLog(client, task_queue)
        self.tasks = TaskSupervisor()
        self.health = HealthTracker(redis)
        self.audit = AuditLog(client, task_queue, cipher)
        self.requests = RequestServices(client, task_queue, cipher, self.ledger, lambda: self.config.agents)
        self.publisher = EventPublisher(client, self.requests.threads, lambda: self.config.agents)
        self.live_config: LiveConfig = LiveConfig(config, self.control_log, redis, self.publisher, self.tasks)
        self.planning = PlanningService(self.live_config, AgentQuotas(self.sliding_windows, cipher), redis)
        self.decisions = DecisionService(self.live_config, self.requests, self.audit)
        self.callbacks = CallbackService(self.live_config, self.requests, self.publisher, self.decisions, redis)
        self.admin = AdminService(self.live_config, self.control_log, self.health, self.audit)

    @classmethod
    async def open(cls, config: Config, for_worker: bool = False) -> Self:
        """Build a container and start its background tasks. `for_worker` connects at once, or raises `Unavailable`."""
        container = cls(config, await connect_to_temporal(config, for_worker))
        reloader = ConfigReloader(container.live_config, container.audit, container.cipher, container.tasks)
        container.tasks.start_task(container.control_log.watch_changes())
        container.tasks.start_task(container.health.run_sync_loop(lambda: container.live_config.channels))
        if config._source_path:
            container.tasks.start_task(reloader.watch_config_file(config._source_path))
        if for_worker:
            container.tasks.start_task(reloader.audit_keys(config))
        return container

    @property
    def config(self) -> Config:
        """The configuration in force."""
        return self.live_config.config

    async def close(self) -> None:
        """Cancel the background tasks, and close the channels and connections."""
        await self.tasks.cancel_all()
        await self.live_config.close()
        await self.redis.close()
