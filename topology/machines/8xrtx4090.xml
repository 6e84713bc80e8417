<!-- Eight RTX 4090 on PCIe 4.0 and two CPUs. Written from specifications, not detected. Four on each is assumed. -->
<system version="1">
  <cpu numaid="0">
    <pci busid="0000:01:00.0" link_speed="16.0 GT/s PCIe" link_width="16"><gpu sm="89"/></pci>
    <pci busid="0000:02:00.0" link_speed="16.0 GT/s PCIe" link_width="16"><gpu sm="89"/></pci>
    <pci busid="0000:03:00.0" link_speed="16.0 GT/s PCIe" link_width="16"><gpu sm="89"/></pci>
    <pci busid="0000:04:00.0" link_speed="16.0 GT/s PCIe" link_width="16"><gpu sm="89"/></pci>
  </cpu>
  <cpu numaid="1">
    <pci busid="0000:81:00.0" link_speed="16.0 GT/s PCIe" link_width="16"><gpu sm="89"/></pci>
    <pci busid="0000:82:00.0" link_speed="16.0 GT/s PCIe" link_width="16"><gpu sm="89"/></pci>
    <pci busid="0000:83:00.0" link_speed="16.0 GT/s PCIe" link_width="16"><gpu sm="89"/></pci>
    <pci busid="0000:84:00.0" link_speed="16.0 GT/s PCIe" link_width="16"><gpu sm="89"/></pci>
  </cpu>
</system>
