package lab

// The keeper is the parent of a lab's command, and inherits its orphans. It is a process of
// its own so that it can end them all when the lab does, even if the lab was killed.
const keeperName = "gorxe-lab"

// keeperSetup is the lab's first message to the keeper. Orders follow.
type keeperSetup struct {
	// Namespace is the path of the command's network namespace.
	Namespace string `json:"namespace"`
	Detached  bool   `json:"detached"`
}

type order string

const (
	orderTerminate order = "terminate" // send the command SIGTERM
	orderKill      order = "kill"      // kill every process
	orderEnd       order = "end"       // and then exit
)

// commandStart is the keeper's first message. Without an error, the command's wait status follows.
type commandStart struct {
	Error *StartError `json:"error"`
}
