package main

import (
	"strings"

	"github.com/apache/rocketmq-client-go/v2/primitive"
)

type queue struct {
	Broker string `json:"broker"`
	Queue  int    `json:"queue"`
}

func queueOf(q *primitive.MessageQueue) queue {
	return queue{Broker: q.BrokerName, Queue: q.QueueId}
}

// outgoing is a message to send.
type outgoing struct {
	Body       []byte            `json:"body"`
	Tag        string            `json:"tag"`
	Keys       []string          `json:"keys"`
	Properties map[string]string `json:"properties"`
	Flag       int32             `json:"flag"`
	DelayLevel int               `json:"delay_level"`
	To         *queue            `json:"to"`
}

func (o outgoing) message(topic string) *primitive.Message {
	// The client leaves out empty properties, so an absent tag or key list needs no test.
	message := primitive.NewMessage(topic, o.Body).WithTag(o.Tag).WithKeys(o.Keys)
	message.Flag = o.Flag
	for name, value := range o.Properties {
		message.WithProperty(name, value)
	}
	if o.DelayLevel != 0 {
		message.WithDelayTimeLevel(o.DelayLevel)
	}
	if o.To != nil {
		message.Queue = &primitive.MessageQueue{BrokerName: o.To.Broker, QueueId: o.To.Queue}
	}
	return message
}

func describe(m *primitive.MessageExt) map[string]any {
	var tag any
	if m.GetTags() != "" {
		tag = m.GetTags()
	}
	return map[string]any{
		"topic":           m.Topic,
		"tag":             tag,
		"keys":            strings.FieldsFunc(m.GetKeys(), func(r rune) bool { return r == ' ' }),
		"properties":      m.GetProperties(),
		"flag":            m.Flag,
		"body":            m.Body,
		"broker":          m.Queue.BrokerName,
		"queue":           m.Queue.QueueId,
		"offset":          m.QueueOffset,
		"msg_id":          m.MsgId,
		"offset_msg_id":   m.OffsetMsgId,
		"sys_flag":        m.SysFlag,
		"reconsume_times": m.ReconsumeTimes,
		"born_at_ms":      m.BornTimestamp,
		"stored_at_ms":    m.StoreTimestamp,
		"born_host":       m.BornHost,
		"store_host":      m.StoreHost,
	}
}
