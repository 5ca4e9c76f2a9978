from tests.features.fleet.conftest import fleet, redis  # noqa: F401 - fixtures
from tests.features.state.conftest import pushback  # noqa: F401 - a fixture
