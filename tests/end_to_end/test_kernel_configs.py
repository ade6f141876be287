"""The four guest kernels' configurations, as Kconfig makes them from `kernel-config/`."""

import pytest

from tests.support.assets import KERNEL_CONFIGS, KERNELS
from vmpool.images import kernel

# Named here and not read from kernel-config/, since many come from defaults that a change can turn off.
DEVICES = {
    "x86_64": "64BIT KVM_GUEST PARAVIRT_CLOCK ACPI X86_IO_APIC",
    "aarch64": """
        OF ARM_PSCI_FW ARM_GIC ARM_GIC_V3 ARM_ARCH_TIMER SERIAL_OF_PLATFORM RTC_DRV_PL031 RTC_HCTOSYS
    """,
}
DEFENCES = {
    "x86_64": """
        MITIGATION_PAGE_TABLE_ISOLATION MITIGATION_RETPOLINE MITIGATION_RETHUNK MITIGATION_IBPB_ENTRY
        MITIGATION_IBRS_ENTRY MITIGATION_SPECTRE_BHI MITIGATION_SRSO X86_UMIP SECURITY_PERF_EVENTS_RESTRICT
    """,
    "aarch64": """
        MITIGATE_SPECTRE_BRANCH_HISTORY UNMAP_KERNEL_AT_EL0 ARM64_E0PD ARM64_PAN ARM64_EPAN ARM64_PTR_AUTH
        ARM64_PTR_AUTH_KERNEL ARM64_BTI RANDOMIZE_BASE
    """,
}
ARM_SERVER_FEATURES = """
    ARM64_LSE_ATOMICS ARM64_HW_AFDBM ARM64_TLB_RANGE ARM64_CNP ARM64_RAS_EXTN ARM64_SVE ARM64_VA_BITS_48
"""
ARM_SERVER_ERRATA = """
    AMPERE_ERRATUM_AC03_CPU_38 ARM64_ERRATUM_1463225 ARM64_ERRATUM_1542419 ARM64_ERRATUM_2067961
    ARM64_ERRATUM_3194386
"""


def config_of(name):
    return (KERNEL_CONFIGS.require() / name).read_text()


def missing_from(name, expected):
    options = kernel.parse_options(config_of(name))
    return [option for option in expected.split() if options.get(f"CONFIG_{option}") != "y"]


@pytest.mark.parametrize("name", KERNELS)
def test_every_wanted_option_reaches_the_configuration(name):
    wanted = kernel.wanted_options(*KERNELS[name])
    actual = kernel.parse_options(config_of(name))
    assert {option: actual.get(option, "n") for option in wanted} == wanted


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_can_drive_firecrackers_machine(name):
    machine, _ = KERNELS[name]
    shared = "VIRTIO_MMIO VIRTIO_BLK VIRTIO_NET VIRTIO_VSOCKETS VMGENID SERIAL_8250_CONSOLE"
    assert missing_from(name, f"{shared} {DEVICES[machine]}") == []


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_has_its_cpus_defences(name):
    machine, _ = KERNELS[name]
    assert missing_from(name, DEFENCES[machine]) == []


@pytest.mark.parametrize("name", KERNELS)
def test_the_disk_can_hold_every_attribute_that_an_image_can(name):
    assert missing_from(name, "EROFS_FS_SECURITY EXT4_FS_SECURITY EROFS_FS_POSIX_ACL EXT4_FS_POSIX_ACL") == []


@pytest.mark.parametrize("name", ["x86_64", "x86_64-docker"])
def test_x86_leaves_off_only_the_mitigation_that_linux_does(name):
    options = kernel.parse_options(config_of(name))
    off = [option for option, value in options.items() if "_MITIGATION_" in option and value == "n"]
    assert off == ["CONFIG_MITIGATION_SLS"]


@pytest.mark.parametrize("name", ["aarch64", "aarch64-docker"])
def test_arm_uses_the_features_of_server_cores_and_avoids_their_errata(name):
    assert missing_from(name, ARM_SERVER_FEATURES + ARM_SERVER_ERRATA) == []
