"""Builds the parts of the service that hold this host's state and depend on no other part."""

from pathlib import Path

from vmpool.audit.log import AuditLog
from vmpool.config import Config, LiveConfig
from vmpool.guests.burst_gate import BurstGate
from vmpool.guests.reaper import Reaper
from vmpool.images.tenant_images import TenantImageStore
from vmpool.saved.store import SavedStore
from vmpool.service.admission import Admission
from vmpool.service.auth.authenticator import Authenticator
from vmpool.service.auth.keys import SandboxKeys
from vmpool.service.auth.pool_access import PoolAccess
from vmpool.service.auth.tokens import Tokens
from vmpool.service.buffers import Buffers
from vmpool.service.phase import DaemonPhase
from vmpool.service.quotas import Quotas, RateLimiter
from vmpool.service.sandboxes.table import SandboxTable
from vmpool.service.store import Store


class LocalState:
    """Holds what a cluster shares or asks about. It is built first, then the cluster, then the service."""

    def __init__(self, config: Config, state_dir: Path, store: Store) -> None:
        self.config = LiveConfig(config)
        self.state_dir = state_dir
        self.store = store
        self.phase = DaemonPhase()
        self.saved = SavedStore(state_dir)
        self.tenant_images = TenantImageStore(state_dir)
        self.audit = AuditLog(self.config, state_dir)
        self.quotas = Quotas(self.config)
        self.admission = Admission(self.config, self.quotas, self.phase, state_dir)
        self.burst_gate = BurstGate()
        self.reaper = Reaper(self.burst_gate)
        self.rates = RateLimiter(self.quotas)
        self.buffers = Buffers(self.quotas)
        self.sandboxes = SandboxTable(store, self.saved)
        self.tokens = Tokens(store)
        self.pool_access = PoolAccess(self.config, store)
        self.keys = SandboxKeys(self.tokens, self.sandboxes)
        self.auth = Authenticator(self.config, self.tokens, self.keys, self.audit)
