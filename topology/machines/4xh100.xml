<!-- Four H100 SXM on NVSwitches. Written from specifications, not detected. -->
<system version="1">
  <cpu numaid="0">
    <pci busid="0000:01:00.0" link_speed="32.0 GT/s PCIe" link_width="16"><gpu sm="90"><nvlink target="0000:f0:00.0" count="18" tclass="0x068000"/></gpu></pci>
    <pci busid="0000:02:00.0" link_speed="32.0 GT/s PCIe" link_width="16"><gpu sm="90"><nvlink target="0000:f0:00.0" count="18" tclass="0x068000"/></gpu></pci>
    <pci busid="0000:03:00.0" link_speed="32.0 GT/s PCIe" link_width="16"><gpu sm="90"><nvlink target="0000:f0:00.0" count="18" tclass="0x068000"/></gpu></pci>
    <pci busid="0000:04:00.0" link_speed="32.0 GT/s PCIe" link_width="16"><gpu sm="90"><nvlink target="0000:f0:00.0" count="18" tclass="0x068000"/></gpu></pci>
  </cpu>
</system>
