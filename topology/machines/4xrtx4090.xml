<!-- Four RTX 4090 on PCIe 4.0. Written from specifications, not detected. One CPU is assumed. -->
<system version="1">
  <cpu numaid="0">
    <pci busid="0000:01:00.0" link_speed="16.0 GT/s PCIe" link_width="16"><gpu sm="89"/></pci>
    <pci busid="0000:02:00.0" link_speed="16.0 GT/s PCIe" link_width="16"><gpu sm="89"/></pci>
    <pci busid="0000:03:00.0" link_speed="16.0 GT/s PCIe" link_width="16"><gpu sm="89"/></pci>
    <pci busid="0000:04:00.0" link_speed="16.0 GT/s PCIe" link_width="16"><gpu sm="89"/></pci>
  </cpu>
</system>
