package doctor

import (
	"slices"
	"testing"
)

const adapterMAC = "02:00:00:00:00:01"

// adapterFiles is sysfs for an RDMA device whose second GID has that type and interface.
func adapterFiles(device, bus, address, driver, port, gidType, netdev string) []string {
	parent := "sys/devices/" + address
	dir := parent + "/infiniband/" + device
	files := []string{
		"sys/class/infiniband/" + device, "-> ../../devices/" + address + "/infiniband/" + device,
		dir + "/device", "-> ../../../" + address,
		dir + "/ports/" + port + "/link_layer", "Ethernet\n",
		parent + "/driver", "-> ../../bus/" + bus + "/drivers/" + driver,
		parent + "/subsystem", "-> ../../bus/" + bus,
	}
	if attrs := dir + "/ports/" + port + "/gid_attrs/"; gidType != "" {
		files = append(files, attrs+"types/0", "IB/RoCE v1\n", attrs+"ndevs/0", netdev+"\n", attrs+"types/1", gidType+"\n", attrs+"ndevs/1", netdev+"\n")
	}
	return files
}

func TestAdapterThatKeepsThePort(t *testing.T) {
	const pci, net = "0000:06:00.0", "sys/class/net/"
	on := func(driver, netdev string) []string {
		return adapterFiles("roce0", "pci", pci, driver, "1", "RoCE v2", netdev)
	}
	interfaces := []string{
		net + "eth0.7/lower_eth0", "-> ../eth0", net + "br0/lower_eth0.7", "-> ../eth0.7",
		net + "vx0/lower_eth0", "-> ../eth0", net + "vx0/uevent", "DEVTYPE=vxlan\nINTERFACE=vx0\n",
		net + "bond0/lower_eth1", "-> ../eth1", net + "bond0/uevent", "DEVTYPE=bond\n", net + "eth1/master", "-> ../bond0",
	}
	for _, name := range []string{"eth0", "eth1", "eth0.7", "br0", "vx0", "bond0"} {
		interfaces = append(interfaces, net+name+"/address", adapterMAC+"\n")
	}
	interfaces = append(interfaces, net+"eth2/address", "02:00:00:00:00:09\n")

	for name, c := range map[string]struct {
		iface   string
		files   []string
		verdict Verdict
		text    string
	}{
		"mlx5": {"eth0", on("mlx5_core", "eth0"), Fail, "roce0 (driver mlx5_core) keeps UDP port 4791 on eth0 for itself, ahead of gorxe; use roce0 itself, or turn its RoCE off: " +
			"run `devlink dev param set pci/0000:06:00.0 name enable_roce value false cmode driverinit` and `devlink dev reload pci/0000:06:00.0`"},
		"subfunction":     {"eth0", adapterFiles("mlx5_2", "auxiliary", "mlx5_core.sf.2", "mlx5_core.sf", "1", "RoCE v2", "eth0"), Fail, "reload auxiliary/mlx5_core.sf.2"},
		"ice":             {"eth0", on("ice", "eth0"), Fail, "set pci/0000:06:00.0 name enable_roce value false cmode runtime`"},
		"bnxt":            {"eth0", on("bnxt_en", "eth0"), Fail, "cmode permanent` and reboot"},
		"second port":     {"eth0", adapterFiles("mlx4_0", "pci", pci, "mlx4_core", "2", "RoCE v2", "eth0"), Warn, "mlx4_0 (driver mlx4_core) may keep"},
		"under a VLAN":    {"eth0.7", on("ice", "eth0"), Fail, "on eth0.7"},
		"under a bridge":  {"br0", on("ice", "eth0"), Fail, "on br0"},
		"bond":            {"bond0", on("mlx5_core", "bond0"), Fail, "take its ports out of bond0"},
		"port of a bond":  {"eth1", on("mlx5_core", "bond0"), Fail, "take its ports out of bond0"},
		"under a tunnel":  {iface: "vx0", files: on("mlx5_core", "eth0")},
		"other interface": {iface: "eth1", files: on("mlx5_core", "eth0")},
		"other namespace": {iface: "eth2", files: on("mlx5_core", "eth2")},
		"RoCE off":        {iface: "eth0", files: adapterFiles("mlx5_0", "pci", pci, "mlx5_core", "1", "", "")},
		"iWARP or RoCEv1": {iface: "eth0", files: adapterFiles("irdma0", "pci", pci, "ice", "1", "IB/RoCE v1", "eth0")},
		"kernel rxe":      {iface: "eth0", files: append(on("virtio_net", "eth0"), "sys/devices/"+pci+"/infiniband/roce0/parent", "eth0\n")},
	} {
		t.Run(name, func(t *testing.T) {
			var found []Finding
			machineWith(slices.Concat(interfaces, c.files)...).adapters(c.iface, adapterMAC, Fail, func(f Finding) { found = append(found, f) })
			if len(found) > 1 || (len(found) == 1) != (c.text != "") {
				t.Fatalf("found %+v", found)
			}
			if c.text != "" {
				want(t, found[0], c.verdict, c.text)
			}
		})
	}
}
