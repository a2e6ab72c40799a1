// Command go-peer runs the commands on stdin, in order, on Apache's Go client.
package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	"github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/rlog"
)

type peer struct {
	nameServers []string
	out         *output
	producers   map[string]rocketmq.Producer
	consumers   map[string]*pushConsumer
}

// header is the part that every command has.
type header struct {
	ID json.RawMessage `json:"id"`
	Op string          `json:"op"`
}

// clientOptions is what producers and consumers have in common.
type clientOptions struct {
	Group     string `json:"group"`
	Namespace string `json:"namespace"`
	AccessKey string `json:"access_key"`
	SecretKey string `json:"secret_key"`
}

// newInstance is unique, so that each client has its own connections.
func newInstance() string {
	return fmt.Sprintf("%d#%d", os.Getpid(), time.Now().UnixNano())
}

func (o clientOptions) credentials() primitive.Credentials {
	return primitive.Credentials{AccessKey: o.AccessKey, SecretKey: o.SecretKey}
}

func main() {
	if len(os.Args) != 3 || os.Args[1] == "" {
		log.Fatal("usage: go-peer NAMESRV LOG-FILE")
	}
	if err := rlog.SetOutputPath(os.Args[2]); err != nil {
		log.Fatal(err)
	}
	p := &peer{
		nameServers: strings.Split(os.Args[1], ";"),
		out:         &output{encoder: json.NewEncoder(os.Stdout)},
		producers:   map[string]rocketmq.Producer{},
		consumers:   map[string]*pushConsumer{},
	}
	// Stdout belongs to the protocol, whatever a library prints.
	os.Stdout = os.Stderr

	input := bufio.NewReader(os.Stdin)
	for {
		line, err := input.ReadBytes('\n')
		if len(bytes.TrimSpace(line)) > 0 {
			p.answer(line)
		}
		if err != nil {
			break
		}
	}
	p.stopAll()
}

// resolver replaces the client's default, which asks a public web server for name servers.
func (p *peer) resolver() primitive.NsResolver {
	return primitive.NewPassthroughResolver(append([]string(nil), p.nameServers...))
}

func (p *peer) answer(line []byte) {
	var h header
	var result any
	err := json.Unmarshal(line, &h)
	if err == nil {
		result, err = p.run(h.Op, line)
	}
	if err != nil {
		p.out.write(map[string]any{"id": h.ID, "error": err.Error()})
	} else {
		p.out.write(map[string]any{"id": h.ID, "ok": result})
	}
}

func (p *peer) run(op string, line []byte) (any, error) {
	switch op {
	case "start_producer":
		return call(p.startProducer, line)
	case "stop_producer":
		return call(p.stopProducer, line)
	case "send":
		return call(p.send, line)
	case "start_consumer":
		return call(p.startConsumer, line)
	case "stop_consumer":
		return call(p.stopConsumer, line)
	case "assigned":
		return call(p.assigned, line)
	default:
		return nil, fmt.Errorf("unknown op %s", op)
	}
}

// call refuses unknown fields, so that an option only the Java peer has is not ignored in silence.
func call[Command any](op func(Command) (any, error), line []byte) (any, error) {
	decoder := json.NewDecoder(bytes.NewReader(line))
	decoder.DisallowUnknownFields()
	var command Command
	if err := decoder.Decode(&command); err != nil {
		return nil, err
	}
	return op(command)
}

func (p *peer) stopAll() {
	for name, c := range p.consumers {
		if err := c.client.Shutdown(); err != nil {
			log.Printf("stopping consumer %s: %v", name, err)
		}
	}
	for name, client := range p.producers {
		if err := client.Shutdown(); err != nil {
			log.Printf("stopping producer %s: %v", name, err)
		}
	}
}
